"""Judges a KernelBench solution: finds sizes and weights with which it works, and searches its inputs."""

from __future__ import annotations

import functools
import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from mutkern import cache
from mutkern.corpus import parameters
from mutkern.corpus.edges import ONE_SIGN, filled, ragged, scaled_down
from mutkern.corpus.loader import LoadedProblem
from mutkern.corpus.problem import Problem
from mutkern.corpus.recipe import Recipe
from mutkern.device import open_device
from mutkern.errors import MutkernError, describe
from mutkern.imported.declaration import Declaration, make_problem
from mutkern.imported.kernelbench_declare import Fit, convolves, declare, origin_of
from mutkern.imported.kernelbench_runtime import Reference
from mutkern.imported.kernelbench_sizes import Sizes
from mutkern.imported.solution_text import uses_half, uses_tf32
from mutkern.model import FaultKind, Obstacle
from mutkern.verification.finding import Finding
from mutkern.verification.judge import CandidateJudge, Setting
from mutkern.verification.own_inputs import Outcome, OwnInput, OwnInputs, solution_at
from mutkern.verification.search import check_kernel_use, search_for_witness, without_kernels
from mutkern.verification.sizes import Ladder, Size
from mutkern.verification.task import Benchmark, Task
from mutkern.witness.candidates import sequences, shared_pool
from mutkern.words import listed
from mutkern.workers.checkpoint import Checkpoint

# In units of `Shapes.work`: the most at which the reference runs on the CPU although there is a GPU, the most
# for one run in the simulator, and what the whole search may take on a GPU and in the simulator.
_LIGHT, _MOST_SIMULATED, _SEARCH_ON_GPU, _SEARCH_SIMULATED = 2**21, 2**29, 2**31, 2**27
_SIMULATED_STEPS = 2**29
_MOST_SEARCHED = 2**22  # elements of the inputs and outputs
_FEWEST_INPUTS, _MOST_INPUTS, _MOST_LAUNCHES = 8, 64, 400
_ALIKE = 4  # errors within this factor of each other have one cause

Run = tuple[Size, Outcome]


@dataclass
class Fitted:
    """A solution's problem at a size where it works, with what its own inputs have shown."""

    fit: Fit
    declared: Declaration
    output_sizes: list[float]
    work: int
    affordable: int  # how many inputs a search can try in a few seconds


class Examination:
    """Each run on the benchmark's own inputs is kept in the checkpoint, as it may break the GPU's context."""

    def __init__(
        self, checkpoint: Checkpoint, task: Task, finding: Finding, deadline: float = math.inf
    ) -> None:
        assert isinstance(task.problem, Benchmark)
        self._checkpoint, self._task, self._finding = checkpoint, task, finding
        self._benchmark, self._device = task.problem, open_device(task.target)
        try:
            self._ladder = Ladder(self._benchmark, task.text)
            self._first = next(self._ladder.reduced())
            if self._can_search(self._first) and self._can_run(self._first):
                self._small = self._declare(Fit(self._first.constants, runs_on=self._place(self._first)))
            else:  # nothing can be learned of its model cheaply
                origin = origin_of(self._benchmark.source, "cpu", "cpu")
                self._small = Declaration("", "", origin, tf32=self._allows_tf32(True))
        except Exception as error:
            raise MutkernError(describe(error, self._benchmark.path)) from None
        self._own = OwnInputs(
            task.program, self._benchmark.source, self._device, self._small.tf32, self._small.origin
        )
        self._own.deadline = deadline

    def _allows_tf32(self, is_convolution: bool) -> bool:
        if policy := self._task.rules.precision:
            return policy not in ("float32", "float64")
        # On a GPU the benchmark's own convolutions use TF32, whose products are as precise as those of fp16.
        return uses_tf32(self._task.text) or (is_convolution and uses_half(self._task.text))

    def _declare(self, fit: Fit) -> Declaration:
        benchmark = self._benchmark

        def make() -> dict[str, Any]:
            declared = declare(benchmark.name, benchmark.source, fit, benchmark.settings)
            return asdict(declared) | {"convolves": convolves(declared.origin)}

        settings = repr(
            (benchmark.settings.sizes, benchmark.settings.ranges, benchmark.settings.max_elements)
        )
        given = (
            benchmark.name,
            benchmark.source,
            settings,
            fit.sizes,
            fit.runs_on,
            fit.pairing.varied_in_model,
        )
        data = cache.remember("declared", cache.digest(given, cache.code_version("imported")), make)
        is_convolution = data.pop("convolves")
        return Declaration(**data | {"tf32": self._allows_tf32(is_convolution)})

    def _place(self, size: Size) -> str:
        return "cpu" if self._device.is_simulated or size.shapes.work <= _LIGHT else "cuda"

    def _can_search(self, size: Size) -> bool:
        tensors = size.shapes.elements - size.shapes.parameters
        most = _MOST_SEARCHED * (8 if size.constants == self._first.constants else 1)
        return max(tensors, size.shapes.largest // 16) <= most

    def _can_run(self, size: Size) -> bool:
        return not self._device.is_simulated or size.shapes.work <= _MOST_SIMULATED

    def run(self, given: OwnInput) -> Outcome:
        return self._checkpoint.get_or_run(repr(given), functools.partial(self._own.run, given))

    def _try(self, size: Size) -> Outcome:
        """Runs the solution with its own weights, and if that fails, with the model's."""
        place, mode = self._place(size), self._benchmark.settings.weights
        given = OwnInput(size.constants, mode == "copy", "cpu" if self._can_search(size) else place, place)
        known = next(
            (o.input for o in self._checkpoint.results.values() if getattr(o, "is_right", False)), None
        )
        outcome = self.run(replace(given, copies=known.copies) if known else given)
        if outcome.symptom and mode is None and outcome.pairing.differs and not outcome.input.copies:
            copied = self.run(replace(given, copies=True))
            outcome = copied if copied.pairing.copied or copied.pairing.is_guessed else outcome
        # A GPU draws other numbers than the CPU if the solution divides its weights up in another way.
        if outcome.symptom and outcome.input.builds_on == "cuda" and outcome.pairing.has_others:
            outcome = self.run(replace(outcome.input, builds_on="cpu"))
        return outcome

    def _at_stated_size(self) -> Outcome | None:
        size = self._ladder.stated
        is_due = not self._device.is_simulated or (self._can_run(size) and self._can_search(size))
        return self._try(size) if is_due else None

    def fit(self) -> Fitted | None:
        """Finds the smallest size at which the solution works. Without one, the finding says why."""
        failures, works = self._reduced_runs()
        stated = self._at_stated_size() if failures or not works else None
        larger = works[1] if works else stated
        if larger and larger.is_right:
            # A larger size allows a larger error, so there the same imprecision may pass.
            shown = [(s, o) for s, o in failures if o.is_mild and o.severity <= _ALIKE * larger.error]
            if not shown:
                for size, failed in failures[:1]:
                    self._finding.note(
                        f"It may not be meant for {self._changes(size)}, where {failed.detail}."
                    )
                return self._fitted(*works) if works else None
            self._convict(shown[0][1])
        elif stated and stated.symptom:
            # A failure that it also has at the stated size is not the reduction's doing.
            shown = [
                (s, o) for s, o in failures if (o.symptom, o.is_mild) == (stated.symptom, stated.is_mild)
            ]
            self._convict(next((o for s, o in shown if s.keeps_tiles and s.convicts(o)), stated))
            self._finding.result.stated_size = True
        elif shown := [
            (s, o) for s, o in failures if s.convicts(o) and (not stated or stated.exceeds_device)
        ]:
            size, outcome = max(shown, key=lambda pair: pair[0].keeps_tiles)
            self._convict(outcome, is_own=size.keeps_tiles)
        else:
            self._finding.unknown(self._why_unknown(failures, stated))
        # An imprecise solution may also be plainly wrong elsewhere.
        is_open = shown and shown[0][1].is_mild and not self._finding.is_settled
        return self._fitted(*shown[0], is_counted=True) if is_open else None

    def _reduced_runs(self) -> tuple[list[Run], Run | None]:
        """Tries ever larger sizes. Returns those at which it fails, and the first at which it works."""
        failures: list[Run] = []
        for size in self._ladder.reduced():
            is_proved = (
                any(s.keeps_tiles and s.convicts(o) for s, o in failures) and not self._ladder.has_sizes
            )
            if not (self._can_search(size) and self._can_run(size)) or (
                is_proved and size.shapes.work > _LIGHT
            ):
                continue
            if (outcome := self._try(size)).is_right:
                return failures, (size, outcome)
            failures.append((size, outcome))
            if (stated := self._at_stated_size()) and not (stated.is_right or stated.exceeds_device):
                break
        return failures, None

    def fit_at(self, sizes: Sizes) -> Fitted | None:
        """Fits the solution at one of its reduced sizes, whether or not it is right there."""
        found = (size for size in self._ladder.reduced() if size.constants == sizes)
        size = next((size for size in found if self._can_search(size)), None)
        return None if size is None else self._fitted(size, self._try(size))

    def _why_unknown(self, failures: list[Run], stated: Outcome | None) -> str:
        if stated is not None:
            return f"it cannot be run: {stated.detail}"
        if not failures:
            return "the problem is too large for the simulator, even when it is reduced. Use a GPU"
        if len({outcome.detail for _, outcome in failures}) == 1 and failures[0][1].cannot_run:
            return f"it cannot be run with {self._changes(failures[-1][0])}: {failures[-1][1].detail}"
        size, outcome = failures[-1]
        return (
            f"it fails with {self._changes(size)} ({outcome.detail}), but may be meant for the stated size "
            "alone. Use a GPU, or name legal sizes with --size"
        )

    def _changes(self, size: Size) -> str:
        stated = self._ladder.stated.constants
        return (
            ", ".join(f"{n}={value}" for n, value in size.constants.items() if value != stated[n])
            or "its sizes"
        )

    def _convict(self, outcome: Outcome, is_own: bool = True) -> None:
        assert outcome.symptom
        if outcome.pairing.is_guessed and outcome.outputs:
            self._finding.unknown(
                "its answer differs, but its weights could not be matched with those of Model",
                Obstacle.CANDIDATE,
            )
            return
        is_own = is_own and not (outcome.input.ranges or outcome.input.parameters)
        kind = FaultKind.OWN_INPUTS if is_own else FaultKind.OTHER_INPUTS
        self._finding.wrong(outcome.input, outcome.symptom, outcome.detail, outcome.severity, kind)
        self._count(outcome)

    def _count(self, outcome: Outcome) -> None:
        result, given = self._finding.result, outcome.input
        is_stated = given.sizes == self._ladder.stated.constants
        result.inputs_tried += not outcome.is_blind
        result.stated_size = result.stated_size or is_stated
        phrase = "other values" if given.ranges else "the benchmark's own inputs"
        phrase += " at the stated size" if is_stated else " at a reduced size"
        result.tried += [phrase] * (phrase not in result.tried and not outcome.is_blind)
        if outcome.pairing.copied:
            self._finding.note("Its weights were copied from Model, since the same seed gives it other ones.")

    def _fitted(self, size: Size, outcome: Outcome, is_counted: bool = False) -> Fitted:
        if not is_counted:
            self._count(outcome)
        fit = Fit(size.constants, outcome.pairing, outcome.input.runs_on)
        work = size.shapes.work + size.shapes.products
        # In the simulator the kernels take the time. On a GPU, each launch waits for the other workers.
        if self._device.is_simulated:
            affordable = min(
                _SEARCH_SIMULATED // size.shapes.work, _SIMULATED_STEPS // (outcome.trace.cost + 1)
            )
        else:
            affordable = min(
                _SEARCH_ON_GPU // size.shapes.work, _MOST_LAUNCHES // (outcome.trace.launches or 1)
            )
        return Fitted(fit, self._declare(fit), outcome.output_sizes, work, affordable)

    def search(self, fitted: Fitted, deadline: float) -> None:
        judge, finding = judge_for(self._task, fitted), self._finding
        judge.deadline, pool = deadline, _standard_inputs(judge.problem)
        has_sizes = any(dim.low < dim.high for dim in judge.problem.dims.values())
        most = len(pool) + _MOST_INPUTS if has_sizes else _MOST_INPUTS
        budget = self._task.rules.budget or max(_FEWEST_INPUTS, min(most, fitted.affordable))
        if budget < most:
            pool = [recipe for recipe in pool if recipe.earlier_calls <= 1]
        search_for_witness(judge, finding, pool[: max(_FEWEST_INPUTS, budget - budget // 8)], budget)
        if finding.witness is not None and finding.witness.parameters and fitted.fit.pairing.lacking:
            finding.note(f"It has no parameter for {listed(fitted.fit.pairing.lacking[:4])} of Model.")
        if not finding.is_settled:
            judge.deadline = float("inf")
            check_kernel_use(judge, finding, self._task.rules.require_kernel)

    def try_stated_size(self, is_only_size: bool) -> None:
        """Some faults exist only there. If no smaller size works, it also gets a few other values."""
        if (outcome := self._at_stated_size()) is None:
            if self._finding.witness is None:
                self._finding.note("The stated size was not tried, since that needs a GPU.")
            return
        outcomes, specs = [outcome], list(self._small.inputs.values())
        ends = {i: spec[3] for i, spec in enumerate(specs) if spec[2] == "range"}
        if is_only_size and outcome.is_right:
            lower = {i: (low, (low + high) / 2) for i, (low, high) in ends.items()}
            highest = {i: (high, high) for i, (_, high) in ends.items()}
            kinds = parameters.KINDS[-1:] if outcome.pairing.varied_in_model else ()
            others = [
                *((ranges, "") for ranges in (ends, lower, highest) if ranges),
                *((ends, kind) for kind in kinds),
            ]
            outcomes += [self.run(replace(outcome.input, ranges=r, parameters=kind)) for r, kind in others]
            self._finding.note("It works at no smaller size, so only a few inputs were tried.")
        for each in outcomes:
            if each.cannot_run:
                self._finding.note(f"It could not be run at the stated size: {each.detail}.")
            elif each.symptom:
                self._convict(each)
            elif each.input.sizes != self._first.constants or is_only_size:
                self._count(each)
        if is_only_size and not outcome.trace.launches:
            self._finding.result.uses_kernel = False
            without_kernels(self._finding, outcome.input, False, self._task.rules.require_kernel)

    @property
    def own_inputs(self) -> OwnInputs:
        return self._own


def judge_for(task: Task, fitted: Fitted) -> CandidateJudge:
    assert isinstance(task.problem, Benchmark)
    declared, fit = fitted.declared, fitted.fit
    program = solution_at(
        task.program, task.problem.source, fit.sizes, origin=declared.origin, pairing=fit.pairing
    )
    problem = make_problem(declared, Reference(declared.origin), [["solution.py"]])
    loaded = LoadedProblem(task.problem.path.parent, problem, (), "")
    return CandidateJudge(
        Setting(loaded, (), "", program, fitted.output_sizes, fitted.work), open_device(task.target)
    )


def _standard_inputs(problem: Problem) -> list[Recipe]:
    """The search's standard inputs, in an order that suits a budget of only a few."""
    first, pool = ragged(problem), shared_pool(problem)
    early = [first, *(replace(first, parameters=kind) for kind in parameters.kinds_of(problem))]
    early += [filled(problem, first, fill) for fill in (ONE_SIGN[1], scaled_down(6), *ONE_SIGN[2:])]
    delayed = [replace(first, schedule=schedule) for schedule in ("reverse", "forward")]
    calls = [recipe for recipe in sequences(problem) if recipe.history != "resized"]
    ordinary = [recipe for recipe in pool if recipe.schedule == "ordinary"]
    return list(dict.fromkeys([*early, calls[0], delayed[0], *calls, delayed[1], *ordinary]))
