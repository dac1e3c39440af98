"""Chooses the inputs of a suite.

Almost any input detects most faults, so the kill matrix is filled lazily. We solve for the faults whose rows
are known, try that solution on the others, and measure the rows of those that survive. A solution that is
optimal for some of the faults and detects the rest is optimal for all of them.
"""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass

from mutkern import cover
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import RECONFIGURED, Recipe
from mutkern.cover import Row
from mutkern.model import Status
from mutkern.mutate.rule import SECOND_STREAM
from mutkern.suite import cases as candidates
from mutkern.suite.extremes import extremes
from mutkern.suite.matrix import Matrix
from mutkern.suite.noise import CandidateNoise
from mutkern.witness.measure import ratio_to
from mutkern.witness.state import Classification

# Inputs are chosen with limits of the first number times the noise. A limit may then rise to the second.
_MIN_HEADROOM, _MAX_HEADROOM = 4.0, 32.0
_NEW_ROWS, _FAULTS_AT_ONCE = 8, 64
# If fewer candidates than this detect a fault, further ones are made from its witness.
_MIN_DETECTIONS = 3
_IMPROVEMENT_ROUNDS = 2
# Where the faults need fewer inputs, the rest go to extremes of the domain, for bugs that no rule made.
_USUAL_INPUTS = 4
_STEPS_OF_A_CALL = 2**14  # the cost of a call apart from its kernel
_MANY_STEPS = 2**23


@dataclass(frozen=True)
class Goal:
    """What to optimise."""

    by_time: bool = False  # the run time instead of the number of inputs
    budget: int | None = None  # the most inputs
    seconds: float = 60.0  # the solver's time limit
    may_be_empty: bool = False

    @property
    def allowance(self) -> int:
        """The number of inputs that a suite may have even if its faults need fewer."""
        return 0 if self.by_time or self.may_be_empty else _USUAL_INPUTS


class Fit:
    """The inputs chosen for some faults. Only the given variants have any influence on the choice."""

    def __init__(
        self,
        matrix: Matrix,
        originals: Sequence[Program],
        classifications: Sequence[Classification],
        goal: Goal,
    ) -> None:
        self.matrix, self._problem, self._goal = matrix, matrix.problem, goal
        controls = [c for c in classifications if c.status == Status.CONTROL and c.changes_bits]
        self.noise = CandidateNoise(matrix, originals, [control.mutant.program for control in controls])
        faults = [c for c in classifications if c.status == Status.FAULT]
        self._histories = {fault.witness.history for fault in faults if fault.witness} - {""}
        self.faults = _rarest_first([fault for fault in faults if one_call_can_show(fault)])
        self.cases: list[Recipe] = []
        self._hard = _one_of_each_rule(self.faults)[:_NEW_ROWS]  # the faults whose rows the solver gets
        self._add_cases(candidates.from_domain(self._problem))
        self.chosen, self.optimal = self._choose()

    @property
    def usable(self) -> dict[int, Recipe]:
        """The candidates on which correct variants agree, by column."""
        return {i: case for i, case in enumerate(self.cases) if self.noise.is_usable(case)}

    def rows(self, faults: Sequence[Classification]) -> list[Row]:
        """Returns the columns of the candidates that detect each fault."""
        usable = self.usable
        self.matrix.fill("Filling the kill matrix", {f.mutant.program: [*usable.values()] for f in faults})
        return [frozenset(i for i, case in usable.items() if self.kills(case, fault)) for fault in faults]

    def kills(self, case: Recipe, fault: Classification, headroom: float = _MIN_HEADROOM) -> bool:
        """Tells whether an input detects a fault. It is False if that has not been measured."""
        return self._margin(case, fault) > headroom

    def _margin(self, case: Recipe, fault: Classification) -> float:
        cell = self.matrix.cells.get((fault.mutant.program, case))
        return ratio_to(cell.errors, self.noise.times(1, case)) if cell else 0.0

    def try_on(
        self, faults: Sequence[Classification], cases: Sequence[Recipe], factor: float = _MIN_HEADROOM
    ) -> None:
        """Runs each fault on these inputs, until its error on one is above `factor` times the noise."""
        limits = {case: self.noise.times(factor, case) for case in cases}
        self.matrix.fill("Trying inputs", {fault.mutant.program: cases for fault in faults}, limits)

    def _add_cases(self, cases: Sequence[Recipe]) -> bool:
        new = [case for case in dict.fromkeys(cases) if case not in self.cases]
        self.cases += new
        self.noise.estimate(new)
        return bool(new)

    def _choose(self) -> tuple[list[Recipe], bool]:
        """Returns the inputs, and whether they are proved optimal.

        The strongest come first and the slow ones last, since a fault runs only until one detects it.
        """
        improved = 0
        while True:
            rows = self.rows(self._hard)
            rare = [f for f, row in zip(self._hard, rows, strict=True) if len(row) < _MIN_DETECTIONS]
            made = [c for f in rare if f.witness for c in candidates.from_witness(self._problem, f.witness)]
            if self._add_cases(made):
                continue
            answer = self._solve(rows)
            chosen = [self.cases[column] for column in answer.columns]
            chosen.sort(key=lambda case: -sum(self.kills(case, fault) for fault in self._hard))
            chosen.sort(key=lambda case: self.noise.steps(case) > _MANY_STEPS)
            # The cheap checks come first, since any of them may change the answer.
            if survivors := self._survivors(chosen, thorough=improved == _IMPROVEMENT_ROUNDS):
                self._hard += _one_of_each_rule(survivors)[:_NEW_ROWS]
            elif improved < _IMPROVEMENT_ROUNDS:
                improved += 1
                self._add_cases(candidates.improvements(self._problem, chosen))
            elif not self.noise.refine(chosen):
                return chosen, answer.optimal

    def _solve(self, rows: list[Row]) -> cover.Cover:
        usable = self.usable
        # A fault that takes several calls has no row. These extra rows ask for what such faults need.
        needs = [] if self._goal.may_be_empty else [frozenset(usable)]
        if self._histories:
            needs.append(frozenset(i for i, case in usable.items() if self.noise.answer_varies(case)))
        if "resized" in self._histories:
            shapes = dict.fromkeys(case.dims for case in usable.values())
            needs += [frozenset(i for i, case in usable.items() if case.dims != shape) for shape in shapes]
        if RECONFIGURED in self._histories:
            forms = dict.fromkeys(case.choices for case in usable.values())
            needs += [frozenset(i for i, case in usable.items() if case.choices != form) for form in forms]
        reaching = collections.defaultdict(set)
        for i, case in usable.items():
            for extreme in extremes(self._problem, case).items():
                reaching[extreme].add(i)
        bonuses: dict[Row, float] = collections.defaultdict(float)
        for (_, weight), columns in sorted(reaching.items()):
            bonuses[frozenset(columns)] += weight
        times = [1 + self.noise.steps(case) / _STEPS_OF_A_CALL for case in self.cases]
        # Extremes count most. Then we prefer an input that detects more hard faults, and then a quicker one.
        misses = [sum(i not in row for row in rows) / max(len(rows), 1) for i in range(len(times))]
        weight = 1 if self._goal.by_time else 1 / 8
        penalties = [(miss + weight * t / max(times)) / 4 for miss, t in zip(misses, times, strict=True)]
        costs = times if self._goal.by_time else [1.0] * len(times)
        goal = self._goal
        return cover.solve(
            [*rows, *needs], costs, goal.budget, bonuses, penalties, goal.seconds, goal.allowance
        )

    def _survivors(self, chosen: list[Recipe], thorough: bool) -> list[Classification]:
        """Returns a few faults that these inputs miss. Faults that another input missed are tried first."""
        hard = {fault.mutant.id for fault in self._hard}
        tried = (
            (f, c) for f in self.faults for c in self.cases if (f.mutant.program, c) in self.matrix.cells
        )
        escaped = {fault.mutant.id for fault, case in tried if not self.kills(case, fault)}
        others = [fault for fault in self.faults if fault.mutant.id not in hard]
        others.sort(key=lambda fault: fault.mutant.id not in escaped)
        survivors = []
        for start in range(0, len(others) if thorough else 1, _FAULTS_AT_ONCE):
            self.try_on(batch := others[start : start + _FAULTS_AT_ONCE], chosen)
            survivors += [fault for fault in batch if not any(self.kills(case, fault) for case in chosen)]
            if len(survivors) >= _NEW_ROWS // 2:
                break
        return survivors

    def headrooms(self) -> dict[Recipe, float]:
        """Returns each chosen input's limit, as a multiple of its noise.

        Each fault is assigned to the input on which it exceeds the noise most. The limit is the geometric
        mean of the noise and the smallest error among the faults of that input.
        """
        self.try_on(self.faults, self.chosen, _MAX_HEADROOM**2)
        mildest = dict.fromkeys(self.chosen, _MAX_HEADROOM**2)
        for fault in self.faults if self.chosen else ():
            margins = {case: self._margin(case, fault) for case in self.chosen}
            if margins[best := max(margins, key=margins.__getitem__)] > _MIN_HEADROOM:
                mildest[best] = min(mildest[best], margins[best])
        return {case: max(math.floor(math.sqrt(margin)), _MIN_HEADROOM) for case, margin in mildest.items()}


def one_call_can_show(fault: Classification) -> bool:
    """Tells whether a single ordinary call, on any device, can detect this fault."""
    assert fault.witness is not None
    has_history = fault.witness.last_call != fault.witness  # a suite has the reference make any state
    return not (has_history or fault.witness.needs_gpu or fault.mutant.needs == SECOND_STREAM)


def _rarest_first(faults: Sequence[Classification]) -> list[Classification]:
    """Sorts faults by how many share their witness. One with a rare witness is likely to be hard."""
    shared = collections.Counter(fault.witness for fault in faults)
    return sorted(faults, key=lambda fault: (shared[fault.witness], fault.mutant.id))


def _one_of_each_rule(faults: Sequence[Classification]) -> list[Classification]:
    """Returns the first fault of each rule, since similar rows tell the solver nothing new."""
    first: dict[str, Classification] = {}
    for fault in faults:
        first.setdefault(fault.mutant.rule, fault)
    return list(first.values())
