"""The judge of a candidate. Its noise comes from other kernels and from the reference, never from itself."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from triton.runtime.errors import OutOfResources

from mutkern.corpus import parameters
from mutkern.corpus.edges import ragged
from mutkern.corpus.loader import LoadedProblem
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import Recipe
from mutkern.device.base import Device, cannot_judge
from mutkern.device.runner import Runner
from mutkern.errors import Halted, MutkernError, describe
from mutkern.imported.kernelbench_runtime import Reference
from mutkern.model import UNBOUNDED, Symptom
from mutkern.verification.runner import CandidateRunner
from mutkern.witness import measure, no_reference
from mutkern.witness.judge import MARGIN, MAX_NOISE, MAX_SPREAD, Case, Judge, Judgement
from mutkern.witness.measure import MEASURES, Errors, ratio_to, worst_of
from mutkern.witness.observe import Observation
from mutkern.witness.rounding import RoundingErrors

# KernelBench's tolerance in float32. Its problems declare no precision, so nothing below this is an error.
BENCHMARK_TOLERANCE = 1e-4
# The least noise of a candidate in float32. Another formula can lose a few bits that no rounding of
# the reference's own steps shows.
_OTHER_ALGORITHM = 2.0**-18
_ROUNDING_RUNS = 3
_NARROW = ("float16", "bfloat16")
_RANDOM, _MANY_ROWS = ("uniform", "bell", "positive", "negative"), 32
_ILL_CONDITIONED, _FAR_MORE = 5e-4, 16
_LEAST_SCALE = 2.0**-10  # of the legal range. A benchmark does not mean smaller values
_OF_VALUES = (Symptom.NON_FINITE, Symptom.UNWRITTEN, Symptom.INVALID_OUTPUT)


class OutOfTime(BaseException):
    """The search has used its share of the time limit."""


@dataclass(frozen=True)
class Setting:
    """All that a worker needs to judge one candidate."""

    loaded: LoadedProblem
    calibrators: Iterable[Program]  # made only if they are needed
    key: str
    program: Program
    # Of a benchmark: the largest element of each output on its own inputs, and the work of one call.
    usual_sizes: Sequence[float] = ()
    work: int = 0


def is_meant(recipe: Recipe) -> bool:
    return all(fill.scale >= _LEAST_SCALE for _, fill in recipe.fills)


class CandidateJudge(Judge):
    def __init__(self, setting: Setting, device: Device) -> None:
        super().__init__(setting.loaded, setting.calibrators, device, setting.key)
        self.setting, self.deadline = setting, float("inf")
        self.tried: dict[Recipe, Judgement] = {}
        self.not_run: dict[Recipe, str] = {}
        self.exceeds_resources = False
        self.last, self._last_start = Observation(), time.monotonic()
        self._rounding_with = functools.lru_cache(maxsize=512)(self._rounding_errors)
        self._with_originals = functools.lru_cache(maxsize=512)(super()._prepare)

    def runner(self, program: Program) -> Runner:
        is_candidate = program is self.setting.program
        return CandidateRunner(program, self.device) if is_candidate else super().runner(program)

    def new_runner(self, recipe: Recipe | None = None) -> CandidateRunner:
        runner = CandidateRunner(self.setting.program, self.device)
        runner.work = self.setting.work or (recipe.work if recipe else 0)
        return runner

    def check(self, runner: Runner, recipe: Recipe, above: float = 0.0, quick: bool = False) -> Judgement:
        now = time.monotonic()
        if now + (now - self._last_start) > self.deadline:  # this input may take as long as the last one
            raise OutOfTime
        self._last_start = now
        assert isinstance(runner, CandidateRunner)
        runner.work = self.setting.work or recipe.work
        try:
            judgement = super().check(runner, recipe, above, quick)
        except Exception as error:
            if isinstance(error, Halted) or not cannot_judge(error) or self.device.is_broken():
                raise
            self.not_run[recipe] = describe(error)
            return Judgement(is_discarded=True)
        if judgement.symptom is Symptom.EXCEPTION and OutOfResources.__name__ in judgement.detail:
            self.not_run[recipe] = judgement.detail  # another GPU may have the room
            self.exceeds_resources = True
            return Judgement(is_discarded=True)
        if judgement.symptom is Symptom.WRONG_VALUES and all(
            map(measure.is_exact, self._outputs(recipe).values())
        ):
            judgement = replace(judgement, detail="its integers differ from the reference's")
        self.tried[recipe] = judgement
        return judgement

    def is_cheap(self, recipe: Recipe, most: int) -> bool:
        self.check(self.new_runner(), recipe, above=UNBOUNDED)
        return self.last.trace.cost < most and recipe not in self.not_run

    def _prepare(self, recipe: Recipe) -> Case | None:
        """The originals run only if the candidate is in doubt."""
        if self.setting.usual_sizes and not is_meant(recipe):
            return None
        return None if (expected := self._expected(recipe)) is None else Case(expected, {})

    def check_observation(
        self, program: Program, recipe: Recipe, seen: Observation, above: float = 0.0, quick: bool = False
    ) -> Judgement:
        self.last, call = replace(seen, outputs=()), recipe.last_call
        cleared = Judgement(changes_bits=True, stray_access=seen.trace.stray_access)
        if seen.symptom:
            if seen.symptom in _OF_VALUES and not self._is_usable(call):
                return replace(cleared, is_discarded=True)
            return super().check_observation(program, recipe, seen)
        if seen.severity <= above:
            return cleared
        if (ratio := ratio_to(seen.errors, self._floor(recipe))) <= MARGIN:
            return replace(cleared, score=ratio)
        noise = worst_of([self._floor(recipe), self._rounding(call)])
        if (ratio := ratio_to(seen.errors, noise)) <= MARGIN:
            return replace(cleared, score=ratio, is_discarded=max(noise) > MAX_NOISE)
        if not self._is_usable(call) or self._cancels_in_16_bits(call, seen):
            return replace(cleared, is_discarded=True)
        return super().check_observation(program, recipe, seen, above, quick)

    def limits(self, recipe: Recipe, seen: Observation) -> Errors:
        """The errors up to which a kernel counts as correct on this input."""
        noise = self._noise_of_originals(recipe)
        is_close = seen.errors and ratio_to(seen.errors, noise) <= MARGIN * MAX_SPREAD
        return tuple(MARGIN * error for error in (self.noise(recipe) if is_close else noise))

    def _is_usable(self, recipe: Recipe) -> bool:
        """Whether correct kernels get this input right. Float32 may overflow where the reference does not."""
        if max(self._rounding(recipe)) > MAX_NOISE:
            return False
        if not isinstance(reference := self.problem.reference, Reference):
            return self._with_originals(recipe) is not None
        # A benchmark does not mean inputs on which float32 loses far more than on ordinary ones.
        here, usual = (max(self._rounding_with(own, False)) for own in (recipe, ragged(self.problem)))
        if here > max(_ILL_CONDITIONED, _FAR_MORE * usual) and here > max(self._floor(recipe)):
            return False
        with parameters.using(recipe.parameters):
            inputs = [x.clone() for x in self.inputs.pristine(recipe)]
            outputs = reference.run(reference.model(torch.float32), inputs)
        return max(self._errors_of([y.cpu() for y in outputs], recipe)) <= MAX_NOISE

    def _cancels_in_16_bits(self, recipe: Recipe, seen: Observation) -> bool:
        """Where the problem allows 16-bit arithmetic, an input may be too ill-conditioned for that."""
        precision = self.problem.precision
        if precision.arithmetic not in _NARROW or no_reference.is_lacking(self.problem):
            return False
        moved = self._expected(recipe, within=RoundingErrors(precision.epsilon, False, 0))
        noise = self._errors_of(moved, recipe) if moved else (0.0,)
        return max(noise) > MARGIN * precision.epsilon and seen.severity <= MARGIN * max(noise)

    def _floor(self, recipe: Recipe) -> Errors:
        floor = super()._floor(recipe)
        if not self.setting.usual_sizes:
            if not self._averages_out(recipe):  # then the bias is held to the limit of the other errors
                floor = tuple(floor[i - i % MEASURES] for i in range(len(floor)))
            is_float64 = self.problem.precision.arithmetic == "float64"
            exact = [is_float64 or measure.is_exact(spec) for spec in self._outputs(recipe).values()]
            return tuple(x if exact[i // MEASURES] else max(x, _OTHER_ALGORITHM) for i, x in enumerate(floor))
        outputs = zip(self._outputs(recipe).values(), self._relative_sizes(recipe), strict=True)
        shares = [
            BENCHMARK_TOLERANCE / MARGIN / size * (not measure.is_exact(spec)) for spec, size in outputs
        ]
        return tuple(max(least, shares[i // MEASURES]) for i, least in enumerate(floor))

    def _averages_out(self, recipe: Recipe) -> bool:
        """Whether roundings cancel in the bias. Equal values round alike, and a row shares its factors."""
        shapes = (spec.sizes(dict(recipe.dims)) for spec in self._outputs(recipe).values())
        is_random = all(fill.pattern in _RANDOM for _, fill in recipe.fills)
        return is_random and max(math.prod(shape[:-1]) for shape in shapes) >= _MANY_ROWS

    def _relative_sizes(self, recipe: Recipe) -> list[float]:
        """An output that is far smaller than usual is not held to a smaller error than usual."""
        case = self.case(recipe)
        assert case is not None
        sizes = (float(y.nan_to_num(0.0, 0.0, 0.0).abs().max()) for y in case.expected)
        pairs = zip(sizes, self.setting.usual_sizes, strict=True)
        return [min(1.0, max(size, 1e-24) / min(usual or 1.0, 1.0)) for size, usual in pairs]

    def _originals_noise(self, recipe: Recipe) -> Errors:
        return worst_of([super()._originals_noise(recipe), self._rounding(recipe.last_call)])

    def _rounding(self, recipe: Recipe) -> Errors:
        return self._rounding_with(recipe, self.problem.precision.tf32)

    def _rounding_errors(self, recipe: Recipe, tf32: bool) -> Errors:
        runs = [(0.0,) * len(self._floor(recipe))]
        if no_reference.is_lacking(self.problem):
            return runs[0]
        precision = self.problem.precision
        epsilon = min(precision.epsilon, torch.finfo(torch.float32).eps)
        narrow = precision.epsilon * (precision.arithmetic in _NARROW)
        for seed in range(_ROUNDING_RUNS):
            with contextlib.suppress(MutkernError):  # a reference may do what a dispatch mode cannot follow
                moved = self._expected(recipe, within=RoundingErrors(epsilon, tf32, seed, narrow))
                runs.append((UNBOUNDED,) * len(runs[0]) if moved is None else self._errors_of(moved, recipe))
        return worst_of(runs)

    def _errors_of(self, outputs: Sequence[torch.Tensor], recipe: Recipe) -> Errors:
        case = self.case(recipe)
        assert case is not None
        errors: list[float] = []
        for spec, y, wanted in zip(self._outputs(recipe).values(), outputs, case.expected, strict=True):
            if not spec.compare_by and (spec.dtype.is_floating_point or spec.quantised):
                y = (
                    (y.round() if spec.quantised else y.float()).to(spec.dtype)
                    if spec.dtype.itemsize < 8
                    else y
                )
            errors += measure.errors(spec, self.problem.precision, y, wanted)
        return tuple(min(error, UNBOUNDED) for error in errors)
