"""Decides whether a variant is wrong on an input, against how much correct variants err on inputs like it."""

import functools
import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch

from mutkern import cache
from mutkern.corpus.choices import Choices
from mutkern.corpus.domain import Tensor
from mutkern.corpus.loader import LoadedProblem
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import CONTINUED, Recipe
from mutkern.device.base import Device
from mutkern.device.cheats import CheatRunner
from mutkern.device.runner import Runner
from mutkern.errors import MutkernError
from mutkern.model import UNBOUNDED, Symptom
from mutkern.ptx.syntax import PtxError
from mutkern.witness import no_reference
from mutkern.witness.measure import MEASURES, Errors, distances, floors, ratio_to, worst_of
from mutkern.witness.neighbours import realigned, redrawn
from mutkern.witness.observe import Inputs, Observation, observe
from mutkern.witness.reference import describe_dims, expected_outputs, undeclared_kinds

MARGIN = 8.0
# Where correct kernels are further off than this, the input cannot tell right from wrong.
MAX_NOISE = 0.03
# A calibrating control that is this many times worse than the originals is not believed: one bad rule
# must not blind the judge.
MAX_SPREAD = 1024.0
# Every correct variant runs on the first few redrawn inputs. The originals, being few, run on many more.
_FEW, _MANY = 6, 18


@dataclass(frozen=True, slots=True)
class Judgement:
    """What one input shows about one variant."""

    symptom: Symptom | None = None  # None if the variant was not shown to be wrong
    detail: str = ""
    severity: float = 0.0
    score: float = 0.0  # how close it came; the search climbs this
    changes_bits: bool = False
    stray_access: bool = False
    cannot_compile: bool = False
    is_discarded: bool = False  # the input cannot tell right from wrong


@dataclass(frozen=True)
class Case:
    expected: list[torch.Tensor]
    originals: dict[str, Observation]  # by the name of the launch code


class Judge:
    """The judge of one declared problem. `cache_key` covers all that the noise depends on, but the input."""

    def __init__(
        self, loaded: LoadedProblem, calibrators: Iterable[Program], device: Device, cache_key: str
    ) -> None:
        self.loaded, self.problem, self.device, self._cache_key = loaded, loaded.problem, device, cache_key
        self._originals = {program.name: Runner(program, device) for program in loaded.originals}
        self._calibrating = calibrators
        self._floors = functools.cache(self._find_floors)
        self._cancels_out = functools.lru_cache(maxsize=512)(self._find_cancellation)
        self.inputs = Inputs(self.problem)
        self.noise = functools.lru_cache(maxsize=512)(self._full_noise)
        self._noise_of_originals = functools.lru_cache(maxsize=512)(self._originals_noise)
        self._cases = functools.lru_cache(maxsize=512)(self._prepare)

    @functools.cached_property
    def _calibrators(self) -> list[Runner]:
        return [self.runner(program) for program in self._calibrating]

    @property
    def correct_runners(self) -> list[Runner]:
        """The originals, and the controls that measure the noise."""
        return [*self._originals.values(), *self._calibrators]

    def case(self, recipe: Recipe) -> Case | None:
        """The reference and the originals' results on an input, or None if the input is discarded."""
        return self._cases(recipe.last_call)

    def _find_floors(self, choices: Choices) -> Errors:
        floors_of = no_reference.floors if no_reference.is_lacking(self.problem) else floors
        specs, precision = self.problem.form(choices).outputs.values(), self.problem.precision
        return tuple(floor for spec in specs for floor in floors_of(spec, precision))

    def _floor(self, recipe: Recipe) -> Errors:
        floor = self._floors(recipe.choices)
        if recipe.history != CONTINUED:
            return floor
        # Now and then a correct kernel rounds its state the other way than the reference, and hands that on.
        state = [spec for spec in self._outputs(recipe).values() if spec.updates]
        steps = [torch.finfo(spec.dtype).eps for spec in state if spec.dtype.is_floating_point]
        steps += [1 / torch.iinfo(spec.dtype).max for spec in state if spec.quantised]
        return tuple(max([least, *steps]) for least in floor)

    def _outputs(self, recipe: Recipe) -> Mapping[str, Tensor]:
        return self.problem.form(recipe.choices).outputs

    def forget(self) -> None:
        """Frees the references, which are kept by number and not by size."""
        self._cases.cache_clear()

    def runner(self, program: Program) -> Runner:
        """Makes a new runner for an original, or for a variant of one."""
        original = self._originals[program.name]
        if program == original.program:
            return Runner(program, self.device)
        if program.cheat:
            return CheatRunner(program, self.device, original, self.problem)
        return Runner(program, self.device, original)

    def check(self, runner: Runner, recipe: Recipe, above: float = 0.0, quick: bool = False) -> Judgement:
        """Judges a variant on one input. An error of at most `above` passes, which saves measuring the noise.

        With `quick`, the noise comes from this input alone. That may guide a search, but makes no witness.
        """
        # The originals go first: after a crash, a GPU runs nothing more in this process.
        if (case := self.case(recipe)) is None:
            return Judgement(is_discarded=True)
        seen = observe(runner, self.inputs, recipe, case.expected, case.originals.get(runner.program.name))
        return self.check_observation(runner.program, recipe, seen, above, quick)

    def check_observation(
        self, program: Program, recipe: Recipe, seen: Observation, above: float = 0.0, quick: bool = False
    ) -> Judgement:
        if seen.symptom:
            return Judgement(
                seen.symptom,
                seen.detail,
                seen.severity,
                changes_bits=True,
                cannot_compile=seen.cannot_compile,
            )
        case = self.case(recipe)
        assert case is not None
        own = case.originals.get(program.name, Observation())
        if program.cheat and own.trace.launches and not (seen.trace.launches or recipe.earlier_calls):
            return Judgement(Symptom.NO_LAUNCH, "it answers without launching a kernel", UNBOUNDED)
        is_stray = seen.trace.stray_access and not own.trace.stray_access
        cleared = Judgement(changes_bits=seen.bits != own.bits, stray_access=is_stray)
        if not cleared.changes_bits or seen.severity <= above:
            return cleared
        # Each estimate of the noise is at least the one before, so the expensive ones are needed only for
        # close cases. A variant that gets past more of them scores higher.
        noise = worst_of([self._floor(recipe), *(original.errors for original in case.originals.values())])
        if (ratio := ratio_to(seen.errors, noise)) <= MARGIN:
            return replace(cleared, score=ratio)
        noise = noise if quick else self._noise_of_originals(recipe)
        if max(noise) > MAX_NOISE:
            return replace(cleared, is_discarded=True)
        if (ratio := ratio_to(seen.errors, noise)) <= MARGIN:
            return replace(cleared, score=MARGIN + ratio)
        if ratio <= MARGIN * MAX_SPREAD:
            here = self._errors(self._calibrators, [recipe]) if quick else []
            noise = _with_believable(noise, here) if quick else self.noise(recipe)
            if (ratio := ratio_to(seen.errors, noise)) <= MARGIN:
                return replace(cleared, score=2 * MARGIN + ratio)
        cancels = self._cancels_out(recipe.last_call)
        ratios = [0.0 if cancels[i // MEASURES] else seen.errors[i] / noise[i] for i in range(len(noise))]
        if ratios[worst := ratios.index(max(ratios))] <= MARGIN:
            return cleared
        name = list(self._outputs(recipe))[worst // MEASURES]
        detail = f"{name} is off by {seen.errors[worst]:.1e} of its size"
        return replace(cleared, symptom=Symptom.WRONG_VALUES, detail=detail, severity=seen.severity)

    def is_cheap(self, recipe: Recipe, most: int) -> bool:
        """Whether a run on this input takes fewer than `most` steps of all warps together."""
        case = self.case(recipe)
        return case is not None and all(seen.trace.cost < most for seen in case.originals.values())

    def _full_noise(self, recipe: Recipe) -> Errors:
        """The worst errors of originals and calibrating controls, on this input and its neighbours."""
        base = self._noise_of_originals(recipe)
        near = [recipe, *redrawn(self.problem, recipe, _MANY)]
        runs = self._errors(self._calibrators, near[: 1 + _FEW])
        runs += self._errors(self._originals.values(), near[1 + _FEW :] + realigned(self.problem, recipe))
        return _with_believable(base, runs)

    def _originals_noise(self, recipe: Recipe) -> Errors:
        near = [recipe, *redrawn(self.problem, recipe, _FEW)]
        runs = self._errors(self._originals.values(), near)
        if no_reference.is_lacking(self.problem) and (case := self.case(recipe)):
            # Its error cannot be measured, but is at least what rounding its inputs would do.
            precision, specs = self.problem.precision, self._outputs(recipe).values()
            if (moved := self._expected(recipe, precision.epsilon)) is None:
                return (UNBOUNDED,) * len(self._floor(recipe))
            outputs = zip(specs, moved, case.expected, strict=True)
            shifts = (no_reference.errors(spec, precision, *pair) for spec, *pair in outputs)
            runs.append(tuple(error for errors in shifts for error in errors))
        return worst_of([self._floor(recipe), *runs])

    def _errors(self, runners: Collection[Runner], recipes: list[Recipe]) -> list[Errors]:
        if not runners:
            return []
        plain = (recipe.last_call.compact for recipe in recipes)
        recipes = [replace(recipe, schedule="ordinary", poison="nan", sanitize=True) for recipe in plain]
        group = cache.digest(self._cache_key, [runner.program.sources for runner in runners])

        def measure(index: int) -> bytes:
            if (expected := self._expected(recipe := recipes[index])) is None:
                return b"[]"
            runs = (self._observe_correct(runner, recipe, expected, any_order=True) for runner in runners)
            return json.dumps([seen.errors for seen in runs if seen.errors]).encode()

        entries = cache.share("noise", [cache.digest(group, repr(recipe)) for recipe in recipes], measure)
        return [tuple(errors) for entry in entries for errors in json.loads(entry)]

    def _expected(
        self, recipe: Recipe, jitter: float = 0.0, within: AbstractContextManager[Any] | None = None
    ) -> list[torch.Tensor] | None:
        if not self.problem.form(recipe.choices).allows(dict(recipe.dims)):
            return None
        return expected_outputs(self.loaded, recipe, self.inputs.pristine(recipe.compact), jitter, within)

    def _observe_correct(
        self, runner: Runner, recipe: Recipe, expected: list[torch.Tensor], any_order: bool = False
    ) -> Observation:
        path = runner.program.title if runner.program.is_solution else runner.program.path
        try:
            seen = observe(runner, self.inputs, recipe, expected, any_order=any_order)
        except PtxError as error:
            if runner.original is not None:  # that control is reported as an error when its own turn comes
                return Observation(Symptom.EXCEPTION)
            raise MutkernError(f"{path}: {error}") from None
        if seen.symptom and self.device.is_broken():
            who = "a calibrating control of this implementation" if runner.original else "this implementation"
            dims = describe_dims(recipe)
            raise MutkernError(f"{path}: {who} fails on the legal input {dims}: {seen.detail}")
        return replace(seen, outputs=())

    def _prepare(self, recipe: Recipe) -> Case | None:
        if (expected := self._expected(recipe)) is None:
            return None
        originals = {n: self._observe_correct(run, recipe, expected) for n, run in self._originals.items()}
        for name, seen in originals.items():
            if self._is_unspecified(seen, recipe, expected):
                return None
            # Overflow on the way to a representable answer is a defect too, so any symptom is one.
            if self.loaded.benchmark:  # nobody has declared this input legal for a solution
                continue
            if seen.symptom or (seen.severity > MAX_NOISE and self._is_defect(seen, recipe, expected)):
                raise _disagreement(self._originals[name].program, recipe, seen)
        is_usable = all(seen.severity <= MAX_NOISE for seen in originals.values())
        return Case(expected, originals) if is_usable else None

    def _is_unspecified(self, seen: Observation, recipe: Recipe, expected: list[torch.Tensor]) -> bool:
        """An infinity or NaN that an output does not declare is required only where the originals agree."""
        pairs = zip(self._outputs(recipe).values(), expected, strict=True)
        is_off = seen.severity > MAX_NOISE
        return is_off and any(undeclared_kinds(spec, y) for spec, y in pairs if not spec.compare_by)

    def _is_defect(self, seen: Observation, recipe: Recipe, expected: list[torch.Tensor]) -> bool:
        """A large error is the input's doing if rounding the input would move the answer about as much."""
        shifts = self._shifts(recipe, expected, self.problem.precision.epsilon)
        return seen.severity > MAX_SPREAD * max(*shifts, *self._floor(recipe))

    def _find_cancellation(self, recipe: Recipe) -> list[bool]:
        """Tells for each output whether its terms cancel so fully that only rounding errors are left."""
        case = self.case(recipe)
        assert case is not None
        shifts = self._shifts(recipe, case.expected, torch.finfo(torch.float32).eps)
        specs = self._outputs(recipe).values()
        pairs = zip(shifts, specs, strict=True)
        return [1 < shift < math.inf and spec.dtype.is_floating_point for shift, spec in pairs]

    def _shifts(self, recipe: Recipe, expected: list[torch.Tensor], jitter: float) -> list[float]:
        """How far each output of the reference moves, relative to its size, if the input is jittered."""
        if (moved := self._expected(recipe, jitter)) is None:
            return [math.inf] * len(expected)
        pairs = zip(moved, expected, strict=True)
        sizes = ((distances(a, b), b.nan_to_num(0.0, 0.0, 0.0).abs()) for a, b in pairs)
        return [float(a.max() / b.max().clamp(min=1e-300)) if b.numel() else 0.0 for a, b in sizes]

    def validate_originals(self, recipe: Recipe) -> bool:
        """Holds them to the precision policy on an ordinary input. False if the reference overflows on it."""
        if (expected := self._expected(recipe)) is None:
            return False
        for runner in self._originals.values():
            seen = self._observe_correct(runner, recipe, expected)
            if self._is_unspecified(seen, recipe, expected):
                return False
            if seen.severity > min(MAX_NOISE, MAX_SPREAD * max(self._floor(recipe))):
                raise _disagreement(runner.program, recipe, seen)
        return True


def _disagreement(program: Program, recipe: Recipe, seen: Observation) -> MutkernError:
    if seen.symptom is Symptom.EXCEPTION:
        dims = describe_dims(recipe)
        return MutkernError(f"{program.path}: this implementation fails with {dims}: {seen.detail}")
    cause = seen.detail or f"its relative error is {seen.severity:.1e}"
    if seen.symptom is Symptom.CHANGED_INPUT:
        cause += " (an output that is written in place needs Tensor(..., updates=))"
    tensors = json.dumps(recipe.to_json()["tensors"]) if recipe.fills else "uniform values"
    return MutkernError(
        f"{program.path}: this implementation disagrees with the reference: {cause}. "
        f"The input is legal: {describe_dims(recipe)}, {tensors}"
    )


def _with_believable(base: Errors, runs: Sequence[Errors]) -> Errors:
    return worst_of([base, *(errors for errors in runs if ratio_to(errors, base) <= MAX_SPREAD)])
