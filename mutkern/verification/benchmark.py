"""Judges a KernelBench solution: finds sizes and weights with which it works, and searches its inputs."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from mutkern.corpus import parameters
from mutkern.corpus.edges import ONE_SIGN, filled, ragged, scaled_down
from mutkern.corpus.loader import LoadedProblem
from mutkern.corpus.problem import Problem
from mutkern.corpus.recipe import Recipe
from mutkern.device import open_device
from mutkern.imported.declaration import Declaration, TensorSpec, make_problem
from mutkern.imported.kernelbench_declare import Fit
from mutkern.imported.kernelbench_runtime import Reference
from mutkern.model import FaultKind, Obstacle, Symptom
from mutkern.verification.benchmark_runs import LIGHT, BenchmarkRuns
from mutkern.verification.finding import Finding
from mutkern.verification.judge import CandidateJudge, Setting, is_meant
from mutkern.verification.own_inputs import Outcome, solution_at
from mutkern.verification.search import check_kernel_use, search_for_witness, without_kernels
from mutkern.verification.sizes import Size
from mutkern.verification.task import Benchmark, Task
from mutkern.witness.candidates import sequences, shared_pool
from mutkern.words import listed
from mutkern.workers.checkpoint import Checkpoint

# What a whole search may take: work on a GPU, work and steps in the simulator, and launches on a GPU, where
# each waits for the other workers.
_WORK_ON_GPU, _WORK_SIMULATED, _SIMULATED_STEPS, _MOST_LAUNCHES = 2**31, 2**27, 2**29, 400
_FEWEST_INPUTS, _MOST_INPUTS = 8, 32
_ALIKE = 4  # errors within this factor of each other have one cause
_OF_ANY_SIZE = (Symptom.WRONG_SHAPE, Symptom.WRONG_TYPE, Symptom.TAMPERING, Symptom.UNFINISHED)
_DEFINES_KERNEL = re.compile(r"triton\.jit|__global__")

Run = tuple[Size, Outcome]


@dataclass
class Fitted:
    """A solution's problem at a size where it works, with what its own inputs have shown."""

    fit: Fit
    declared: Declaration
    output_sizes: list[float]
    work: int
    affordable: int  # how many inputs a search can try in a few seconds
    is_like_stated: bool  # the size has all that the solution's source may depend on
    kernels: frozenset[str]  # that it launches


class Examination:
    """Only the stated size is known to be legal for a solution. So a failure at another must be weighed."""

    def __init__(
        self, checkpoint: Checkpoint, task: Task, finding: Finding, deadline: float = math.inf
    ) -> None:
        self._task, self._finding, self._deadline = task, finding, deadline
        self._runs, self._is_simulated = (
            BenchmarkRuns(checkpoint, task, deadline),
            task.target.device == "cpu",
        )
        self._ladder = self._runs.ladder

    def search_reduced(self) -> None:
        """Finds the smallest size at which the solution works, and searches the inputs of that size."""
        finding = self._finding
        if (fitted := self.fit()) is None:
            return
        before, finding.fitted = copy.deepcopy(finding), fitted
        self._search(fitted)
        witness, is_of_kernel = finding.witness, finding.result.kind is not FaultKind.NO_KERNEL
        if fitted.is_like_stated or not (isinstance(witness, Recipe) and is_of_kernel):
            return
        # The fault may need a tail that the stated size lacks.
        if (size := self._like_stated()) and (outcome := self._runs.at(size)).is_right:
            first = copy.deepcopy(finding)
            finding.become(before)
            finding.fitted = self._fitted(size, outcome)
            self._search(finding.fitted, witness)
            if finding.witness is None:
                self._note_size(fitted.fit.sizes, f"on other inputs {first.result.detail}")
            elif finding.result.symptom is first.result.symptom:
                finding.become(first)  # its input is smaller

    def fit_at(self, sizes: Mapping[str, int]) -> Fitted | None:
        """Fits the solution at these sizes, or else at its smallest, whether or not it is right there."""
        small = [size for size in self._ladder.reduced() if self._runs.is_searchable(size)]
        size = next((size for size in small if size.constants == sizes), small[0] if small else None)
        return None if size is None else self._fitted(size, self._runs.at(size))

    def fit(self) -> Fitted | None:
        """Without a size at which the solution works, the finding says what is known."""
        failures, works = self._reduced_runs()
        stated = self._runs.at_stated_size() if failures or not works else None
        is_unconfirmed = not stated or stated.exceeds_device
        if not works and is_unconfirmed:
            works = self._works_in_whole_groups(failures)
        larger = works[1] if works else stated
        if larger and larger.is_right:
            # A larger size allows a larger error, so there the same imprecision may pass.
            shown = [(s, o) for s, o in failures if o.is_mild and o.severity <= _ALIKE * larger.error]
            if not shown:
                for size, failed in failures[:1]:
                    self._note_size(size.constants, failed.detail)
                return self._fitted(*works) if works else None
            self._convict(shown[0][1])
        elif stated and stated.symptom:
            # A failure that it also has at the stated size is not the reduction's doing.
            shown = [
                (s, o) for s, o in failures if (o.symptom, o.is_mild) == (stated.symptom, stated.is_mild)
            ]
            self._convict(self._smallest_like(stated, shown))
            self._count(stated)
        elif shown := [(s, o) for s, o in failures if s.convicts(o) and is_unconfirmed]:
            size, outcome = max(shown, key=lambda pair: pair[0].keeps_tiles)
            self._convict(outcome, is_own=size.keeps_tiles or outcome.symptom in _OF_ANY_SIZE)
        else:
            self._give_up(failures, stated)
        # An imprecise solution may also be plainly wrong elsewhere.
        is_open = shown and shown[0][1].is_mild and not self._finding.is_settled
        return self._fitted(*shown[0]) if is_open else None

    def _works_in_whole_groups(self, failures: list[Run]) -> Run | None:
        """Where the stated size cannot confirm a failure, sizes that are more like it may still refute it."""
        doubtful = [s for s, o in failures if s.convicts(o) and not (o.is_mild or o.symptom in _OF_ANY_SIZE)]
        if not doubtful:
            return None
        larger = self._ladder.in_whole_groups(max(doubtful, key=lambda size: size.keeps_tiles))
        runs = ((size, self._runs.at(size)) for size in larger if self._runs.is_searchable(size))
        return next(((size, outcome) for size, outcome in runs if outcome.is_right and outcome.kernels), None)

    def _smallest_like(self, stated: Outcome, alike: list[Run]) -> Outcome:
        """The smallest size that shows the failure of the stated one, and for the same reason."""
        is_numerical = stated.symptom not in _OF_ANY_SIZE
        if found := next((o for s, o in alike if s.is_like_stated or not is_numerical), None):
            return found
        if (size := self._like_stated()) is None:
            return stated
        outcome = self._runs.at(size)
        return outcome if (outcome.symptom, outcome.is_mild) == (stated.symptom, stated.is_mild) else stated

    def _like_stated(self) -> Size | None:
        return next(
            (s for s in self._ladder.reduced() if s.is_like_stated and self._runs.is_searchable(s)), None
        )

    def _reduced_runs(self) -> tuple[list[Run], Run | None]:
        """Tries ever larger sizes. Returns those at which it fails, and the first at which it works."""
        failures, without_launch = list[Run](), None
        for size in self._ladder.reduced():
            is_proved = (
                any(s.is_like_stated and o.symptom for s, o in failures) and not self._ladder.has_sizes
            )
            if not self._runs.is_searchable(size) or (is_proved and size.shapes.work > LIGHT):
                continue
            if not (outcome := self._runs.at(size)).is_right:
                failures.append((size, outcome))
                if (stated := self._runs.at_stated_size()) and not (stated.is_right or stated.exceeds_device):
                    break
            elif outcome.kernels or size.is_like_stated or not _DEFINES_KERNEL.search(self._task.text):
                return failures, (size, outcome) if outcome.kernels else without_launch or (size, outcome)
            else:  # it may leave any other size than its own to PyTorch
                without_launch = without_launch or (size, outcome)
        return failures, without_launch

    def _give_up(self, failures: list[Run], stated: Outcome | None) -> None:
        if not (failures or stated):
            self._finding.unknown("the problem is too large for the simulator, even when reduced. Use a GPU")
            return
        last = stated or failures[-1][1]
        if stated or (last.cannot_run and {outcome.detail for _, outcome in failures} == {last.detail}):
            obstacle = Obstacle.MACHINE if last.exceeds_device else Obstacle.CANDIDATE
            self._finding.unknown(f"it cannot be run: {last.detail}", obstacle)
        else:
            self._finding.unknown(
                f"it fails with {self._changes(last.input.sizes)} ({last.detail}), but may be meant for the "
                "stated size alone. Use a GPU, or name legal sizes with --size"
            )

    def _changes(self, sizes: Mapping[str, int]) -> str:
        stated = self._ladder.stated.constants
        return (
            ", ".join(f"{name}={size}" for name, size in sizes.items() if size != stated[name]) or "its sizes"
        )

    def _note_size(self, sizes: Mapping[str, int], failure: str) -> None:
        self._finding.note(f"It may not be meant for {self._changes(sizes)}, where {failure}.")

    def _convict(self, outcome: Outcome, is_own: bool = True) -> None:
        assert outcome.symptom
        if outcome.pairing.is_guessed and outcome.outputs:
            reason = "its answer differs, but its weights could not be matched with those of Model"
            self._finding.unknown(reason, Obstacle.CANDIDATE)
            return
        is_own = is_own and not (outcome.input.ranges or outcome.input.parameters)
        kind = FaultKind.OWN_INPUTS if is_own else FaultKind.OTHER_INPUTS
        self._finding.wrong(outcome.input, outcome.symptom, outcome.detail, outcome.severity, kind)
        self._count(outcome)

    def _count(self, outcome: Outcome) -> None:
        result, given = self._finding.result, outcome.input
        is_stated = given.sizes == self._ladder.stated.constants
        result.stated_size = result.stated_size or is_stated
        if outcome.pairing.copied:
            self._finding.note("Its weights were copied from Model, since the same seed gives it other ones.")
        if not (outcome.is_blind or given in self._finding.counted):
            self._finding.counted.append(given)
            result.inputs_tried += 1
            phrase = "other values" if given.ranges else "the benchmark's own inputs"
            phrase += " at the stated size" if is_stated else " at a reduced size"
            result.tried += [phrase] * (phrase not in result.tried)

    def _fitted(self, size: Size, outcome: Outcome) -> Fitted:
        self._count(outcome)
        fit, work, trace = (
            Fit(size.constants, outcome.pairing, outcome.input.runs_on),
            size.shapes.work,
            outcome.trace,
        )
        if self._is_simulated:
            affordable = min(_WORK_SIMULATED // work, _SIMULATED_STEPS // (trace.cost + 1))
        else:
            affordable = min(_WORK_ON_GPU // work, _MOST_LAUNCHES // (trace.launches or 1))
        declared, work = self._runs.declare(fit), work + size.shapes.products
        return Fitted(
            fit, declared, outcome.output_sizes, work, affordable, size.is_like_stated, outcome.kernels
        )

    def _search(self, fitted: Fitted, first: Recipe | None = None) -> None:
        judge, finding = judge_for(self._task, fitted), self._finding
        judge.deadline, pool = self._deadline, _standard_inputs(judge.problem)
        has_sizes = any(dim.low < dim.high for dim in judge.problem.dims.values())
        most = len(pool) + 2 * _MOST_INPUTS if has_sizes else _MOST_INPUTS
        budget = self._task.rules.budget or max(_FEWEST_INPUTS, min(most, fitted.affordable))
        if first is not None:
            sizes = {
                name: dim.nearest(dict(first.dims).get(name, 0)) for name, dim in judge.problem.dims.items()
            }
            pool.insert(0, replace(first, dims=tuple(sizes.items())))
        search_for_witness(judge, finding, pool[: max(_FEWEST_INPUTS, budget - budget // 8)], budget)
        if finding.witness is not None and finding.witness.parameters and fitted.fit.pairing.lacking:
            finding.note(f"It has no parameter for {listed(fitted.fit.pairing.lacking[:4])} of Model.")
        if fitted.kernels and not finding.is_settled:
            judge.deadline = math.inf
            check_kernel_use(judge, finding, self._task.rules.require_kernel)

    def try_stated_size(self) -> None:
        """Some faults exist only there. If no smaller size runs its kernels, it also gets other values."""
        finding, fitted = self._finding, self._finding.fitted
        if (outcome := self._runs.at_stated_size()) is None and finding.witness is None:
            finding.note("The stated size was not tried, since that needs a GPU.")
        elif outcome and outcome.cannot_run and not outcome.exceeds_device and finding.witness is None:
            finding.unknown(f"it cannot be run at the stated size: {outcome.detail}", Obstacle.CANDIDATE)
        elif outcome:
            is_new = outcome.is_right and (fitted is None or not outcome.kernels <= fitted.kernels)
            for each in (outcome, *(self._with_other_values(outcome) if is_new else ())):
                if each.cannot_run:
                    finding.note(f"It could not be run at the stated size: {each.detail}.")
                elif each.symptom:
                    self._convict(each)
                else:
                    self._count(each)
            if is_new:
                finding.note("Its kernels for the stated size run at no smaller one, and so got few inputs.")
        if not finding.is_settled:
            self._require_launch(outcome if outcome and not outcome.cannot_run else None)

    def _with_other_values(self, own: Outcome) -> Iterator[Outcome]:
        specs = (TensorSpec(*spec) for spec in self._runs.smallest.inputs.values())
        ends = {index: tuple(spec.values) for index, spec in enumerate(specs) if spec.kind == "range"}
        lower = {index: (low, (low + high) / 2) for index, (low, high) in ends.items()}
        upper = {index: ((low + high) / 2, high) for index, (low, high) in ends.items()}
        others = [(ranges, "") for ranges in (ends, lower, upper) if ranges]
        others += [(ends, parameters.KINDS[-1])] * bool(own.pairing.varied_in_model)
        for ranges, kind in others:
            if not self._finding.is_settled:
                yield self._runs.run(replace(own.input, ranges=ranges, parameters=kind))

    def _require_launch(self, stated: Outcome | None) -> None:
        fitted, is_required = self._finding.fitted, self._task.rules.require_kernel
        if (fitted and fitted.kernels) or (stated and stated.kernels):
            return
        if stated or (fitted and (fitted.is_like_stated or not _DEFINES_KERNEL.search(self._task.text))):
            witness = stated.input if stated else next(iter(self._finding.counted), None)
            if witness is not None:
                without_kernels(self._finding, witness, False, is_required)
        elif self._finding.witness is None:
            self._finding.unknown("it launches its kernels at no size that could be tried. Use a GPU")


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
    # A longer sequence needs no input of its own, since the search calls one loaded solution many times.
    calls = [r for r in sequences(problem) if r.history != "resized" and r.earlier_calls == 1]
    ordinary = [recipe for recipe in pool if recipe.schedule == "ordinary" and is_meant(recipe)]
    return list(dict.fromkeys([*early, calls[0], delayed[0], *calls, delayed[1], *ordinary]))
