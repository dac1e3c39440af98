"""Chooses the inputs of a suite.

Most faults fall to almost any input, so the kill matrix is filled lazily: solve for the faults whose
rows are known, try the answer on the others, and measure the rows of those that survive. An answer that
is best for some of the faults and detects the rest is best for all of them.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass

from mutkern.corpus.program import Program
from mutkern.corpus.recipe import Recipe
from mutkern.mutate.rule import SECOND_STREAM
from mutkern.suite import cases as candidates
from mutkern.suite import cover
from mutkern.suite.cover import Row
from mutkern.suite.extremes import extremes
from mutkern.suite.matrix import Matrix
from mutkern.suite.noise import Noise
from mutkern.witness.state import Classification

# A limit is this many times the noise while inputs are chosen, and may then be loosened up to the most.
LEAST_HEADROOM, _MOST_HEADROOM = 4.0, 32.0
_NEW_ROWS, _FAULTS_AT_ONCE = 8, 64
# A fault that fewer candidates than this detect brings those made from its witness.
_FEW = 3
_IMPROVEMENTS = 2
_STEPS_OF_A_CALL = 2**14  # what one costs apart from its kernel


@dataclass(frozen=True)
class Goal:
    by_time: bool = False
    budget: int | None = None
    seconds: float = 60.0
    may_be_empty: bool = False


class Fit:
    """Nothing but these faults, originals and controls has any bearing on the result."""

    def __init__(
        self,
        matrix: Matrix,
        originals: Sequence[Program],
        classifications: Sequence[Classification],
        goal: Goal,
    ) -> None:
        self.matrix, self._problem, self._goal = matrix, matrix.problem, goal
        controls = [s.mutant.program for s in classifications if s.status == "control" and s.changes_bits]
        self.noise = Noise(matrix, originals, controls)
        faults = [s for s in classifications if s.status == "fault"]
        self._histories = {s.witness.history for s in faults if s.witness} - {""}
        self.faults = _rarest_first([s for s in faults if one_call_can_show(s)])
        self.cases: list[Recipe] = []
        self._hard: list[Classification] = []
        self._add_cases(candidates.from_domain(self._problem))
        self.chosen, self.optimal = self._choose()

    @property
    def usable(self) -> dict[int, Recipe]:
        """The candidates on which correct variants agree, by column."""
        return {i: case for i, case in enumerate(self.cases) if self.noise.is_usable(case)}

    def rows(self, faults: Sequence[Classification]) -> list[Row]:
        usable = self.usable
        self.matrix.fill(
            "Filling the kill matrix", {fault.mutant.program: list(usable.values()) for fault in faults}
        )
        return [frozenset(i for i, case in usable.items() if self.kills(case, fault)) for fault in faults]

    def kills(self, case: Recipe, fault: Classification, headroom: float = LEAST_HEADROOM) -> bool:
        """As far as is known."""
        return self._margin(case, fault) > headroom

    def _margin(self, case: Recipe, fault: Classification) -> float:
        cell = self.matrix.cells.get((fault.mutant.program, case))
        return cell.exceeds(self.noise.times(1, case)) if cell else 0.0

    def try_on(
        self, faults: Sequence[Classification], cases: Sequence[Recipe], factor: float = LEAST_HEADROOM
    ) -> None:
        enough = {case: self.noise.times(factor, case) for case in cases}
        self.matrix.fill("Trying inputs", {fault.mutant.program: cases for fault in faults}, enough)

    def _add_cases(self, cases: Sequence[Recipe]) -> bool:
        new = [case for case in dict.fromkeys(cases) if case not in self.cases]
        self.cases += new
        self.noise.estimate(new)
        return bool(new)

    def _choose(self) -> tuple[list[Recipe], bool]:
        self._hard = _unlike(self.faults)[:_NEW_ROWS]
        improved = 0
        while True:
            rows = self.rows(self._hard)
            scarce = [
                f.witness for f, row in zip(self._hard, rows, strict=True) if len(row) < _FEW and f.witness
            ]
            if self._add_cases(
                [c for witness in scarce for c in candidates.from_witness(self._problem, witness)]
            ):
                continue
            answer = self._solve(rows)
            chosen = [self.cases[column] for column in answer.columns]
            chosen.sort(key=lambda case: -sum(self.kills(case, fault) for fault in self._hard))
            # The cheap checks come first, since any of them may change the answer.
            if survivors := self._survivors(chosen, thorough=improved == _IMPROVEMENTS):
                self._hard += _unlike(survivors)[:_NEW_ROWS]
            elif improved < _IMPROVEMENTS:
                improved += 1
                self._add_cases(candidates.improvements(self._problem, chosen))
            elif not self.noise.refine(chosen):
                return chosen, answer.optimal

    def _solve(self, rows: list[Row]) -> cover.Cover:
        usable = self.usable
        # Faults that take several calls have no row of their own. These stand for what they need.
        needs = [] if self._goal.may_be_empty else [frozenset(usable)]
        if self._histories:
            needs.append(frozenset(i for i, case in usable.items() if self.noise.answer_varies(case)))
        if "resized" in self._histories:
            shapes = dict.fromkeys(case.dims for case in usable.values())
            needs += [frozenset(i for i, case in usable.items() if case.dims != shape) for shape in shapes]
        reaching = collections.defaultdict(set)
        for i, case in usable.items():
            for extreme in extremes(self._problem, case).items():
                reaching[extreme].add(i)
        wishes: dict[Row, float] = collections.defaultdict(float)
        for (_, weight), columns in sorted(reaching.items()):
            wishes[frozenset(columns)] += weight
        times = [1 + self.noise.steps(case) / _STEPS_OF_A_CALL for case in self.cases]
        # After the extremes: an input that detects more of the hard faults, and then a quicker one.
        misses = [sum(i not in row for row in rows) / max(len(rows), 1) for i in range(len(times))]
        weight = 1 if self._goal.by_time else 1 / 8
        dislikes = [(miss + weight * time / max(times)) / 4 for miss, time in zip(misses, times, strict=True)]
        costs = times if self._goal.by_time else [1.0] * len(times)
        return cover.solve([*rows, *needs], costs, self._goal.budget, wishes, dislikes, self._goal.seconds)

    def _survivors(self, chosen: list[Recipe], thorough: bool) -> list[Classification]:
        """Some, if there are any. Those that have survived an input before are tried first."""
        hard = {fault.mutant.id for fault in self._hard}
        escaped = {
            fault.mutant.id
            for fault in self.faults
            for case in self.cases
            if (fault.mutant.program, case) in self.matrix.cells and not self.kills(case, fault)
        }
        others = sorted(
            (f for f in self.faults if f.mutant.id not in hard), key=lambda f: f.mutant.id not in escaped
        )
        survivors = []
        for start in range(0, len(others) if thorough else 1, _FAULTS_AT_ONCE):
            self.try_on(batch := others[start : start + _FAULTS_AT_ONCE], chosen)
            survivors += [fault for fault in batch if not any(self.kills(case, fault) for case in chosen)]
            if len(survivors) >= _NEW_ROWS // 2:
                break
        return survivors

    def headrooms(self) -> dict[Recipe, float]:
        """For each input: halfway, as a ratio, from the noise to the mildest fault that it shows best."""
        self.try_on(self.faults, self.chosen, _MOST_HEADROOM**2)
        mildest = dict.fromkeys(self.chosen, _MOST_HEADROOM**2)
        for fault in self.faults if self.chosen else ():
            margins = {case: self._margin(case, fault) for case in self.chosen}
            if margins[best := max(margins, key=margins.__getitem__)] > LEAST_HEADROOM:
                mildest[best] = min(mildest[best], margins[best])
        return {case: max(math.floor(math.sqrt(margin)), LEAST_HEADROOM) for case, margin in mildest.items()}


def one_call_can_show(fault: Classification) -> bool:
    assert fault.witness is not None
    return not (fault.witness.history or fault.witness.needs_gpu or fault.mutant.needs == SECOND_STREAM)


def _rarest_first(faults: Sequence[Classification]) -> list[Classification]:
    """A fault whose witness few others share is likely to be hard."""
    shared = collections.Counter(fault.witness for fault in faults)
    return sorted(faults, key=lambda fault: (shared[fault.witness], fault.mutant.id))


def _unlike(faults: Sequence[Classification]) -> list[Classification]:
    """One for each rule, since a row that is like another teaches the solver nothing."""
    first: dict[str, Classification] = {}
    for fault in faults:
        first.setdefault(fault.mutant.rule, fault)
    return list(first.values())
