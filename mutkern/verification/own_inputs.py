"""Runs a KernelBench solution on the benchmark's own inputs, at any size.

The tensors may take many gigabytes. So they stay on one device, the reference is the model in float32, and
errors are measured a part at a time.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from mutkern.corpus import parameters
from mutkern.corpus.calling import as_tuple
from mutkern.corpus.program import Program
from mutkern.device.base import Device, DeviceError, RunOptions, Trace, cannot_judge
from mutkern.errors import Halted, describe
from mutkern.imported import kernelbench_problem as kb
from mutkern.imported.constants import with_constants
from mutkern.imported.kernelbench_declare import input_names, origin_of, with_sizes
from mutkern.imported.kernelbench_runtime import Reference, SolutionModule, initial_model, solution_kernel
from mutkern.imported.kernelbench_shapes import shapes_of
from mutkern.imported.kernelbench_weights import Pairing
from mutkern.model import SEVERE, UNBOUNDED, Symptom
from mutkern.report.schema.verification import InputSummary, WorstElement, as_number
from mutkern.verification.gpu_memory import reserved
from mutkern.verification.judge import BENCHMARK_TOLERANCE
from mutkern.verification.runner import CandidateRunner
from mutkern.witness.judge import MARGIN
from mutkern.witness.observe import failure_of
from mutkern.witness.rounding import RoundingErrors

_PART = 2**25
_TF32_TOLERANCE = MARGIN * 2.0**-10
_LARGE = 2**22  # elements


@dataclass(frozen=True)
class Solution(Program):
    """A KernelBench solution at one size. Without a `pairing`, loading it puts one in `found`."""

    origin: Mapping[str, Any] = field(default_factory=dict, compare=False)
    pairing: Pairing | None = field(default=None, compare=False)
    copies: bool = False
    found: list[Pairing] = field(default_factory=list, compare=False)

    def load(self) -> Callable[..., Any]:
        module = SolutionModule(
            self.origin["source"], self.sources[0][1], self.path, self.origin["builds_on"]
        )
        self.found[:] = [self.pairing or module.pair(self.copies)]
        return solution_kernel(module, self.origin, self.found[0])


def solution_at(program: Program, stated: str, sizes: Mapping[str, int], **fields: Any) -> Solution:
    (name, text), *others = program.sources
    return Solution(program.folder, ((name, with_sizes(text, stated, sizes)), *others), True, **fields)


@dataclass(frozen=True)
class OwnInput:
    """One result of `get_inputs`. Some of its tensors may be drawn again, from the `ranges`."""

    sizes: Mapping[str, int]
    copies: bool = False
    builds_on: str = "cpu"
    runs_on: str = "cpu"
    seed: int = 1  # not the weights' seed, or an input would equal a row of them
    ranges: Mapping[int, tuple[float, float]] = field(default_factory=dict)
    parameters: str = ""


@dataclass
class Outcome:
    """What one such input shows."""

    input: OwnInput
    symptom: Symptom | None = None
    detail: str = ""
    severity: float = 0.0
    error: float = 0.0  # the largest, even if it is allowed
    cannot_run: bool = False  # then `detail` says why
    exceeds_device: bool = False  # it needs more than the device or mutkern has
    is_blind: bool = False  # any answer would pass, since the reference itself is so uncertain
    trace: Trace = field(default_factory=Trace)
    kernels: frozenset[str] = frozenset()
    pairing: Pairing = field(default_factory=Pairing)
    inputs: list[InputSummary] = field(default_factory=list)
    outputs: list[WorstElement] = field(default_factory=list)
    output_sizes: list[float] = field(default_factory=list)
    limits: list[tuple[float, float]] = field(default_factory=list)

    @property
    def is_right(self) -> bool:
        return not (self.symptom or self.cannot_run)

    @property
    def is_mild(self) -> bool:
        return bool(self.symptom) and self.severity <= SEVERE


@dataclass
class _Difference:
    norm: float = 0.0  # relative to that of the reference, as `largest` is to its largest element
    largest: float = 0.0
    size: float = 0.0  # of the reference's largest element
    worst: int = 0
    broken: int = 0  # elements that are wrongly not finite
    poisoned: int = 0


def _parts(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return torch.split(x.reshape(-1), _PART)


def _difference(actual: torch.Tensor, wanted: torch.Tensor) -> _Difference:
    parts = zip(_parts(actual), _parts(wanted), strict=True)
    rows = []
    for got, right in parts:
        got, is_finite = got.to(right.device), right.isfinite()
        distance = (got - right if right.is_floating_point() else (got != right).float()).abs_()
        broken = torch.where(is_finite, ~got.isfinite(), (got != right) & ~(got.isnan() & right.isnan()))
        poisoned = broken & (got.view(torch.int32) == -1) if got.dtype == torch.float32 else broken & False
        distance = distance.nan_to_num_(0.0, 0.0).masked_fill_(broken, math.inf)
        size = right.float().nan_to_num(0.0, 0.0, 0.0).abs_()
        norms = (torch.linalg.vector_norm(x, dtype=torch.float64) for x in (distance, size))
        found = (*norms, *distance.max(0), size.max(), broken.sum(), poisoned.sum())
        rows.append(torch.stack([x.double() for x in found]))
    table = torch.stack(rows).cpu()
    part, size_of_all = int(table[:, 2].argmax()), float(table[:, 4].max())
    scale = max(size_of_all, 1e-24) if wanted.is_floating_point() else 1.0
    norm = float(table[:, 0].norm()) / max(float(table[:, 1].norm()), scale)
    counts = map(int, table[:, 5:].sum(0))
    return _Difference(
        norm, float(table[part, 2]) / scale, size_of_all, part * _PART + int(table[part, 3]), *counts
    )


def _checksum(x: torch.Tensor) -> list[float]:
    """Notices a change without a copy of the tensor."""
    words = x.reshape(-1).view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize])
    return torch.stack([own.sum() for part in _parts(words) for own in (part, part[::3])]).tolist()


class OwnInputs:
    """`stated` is the problem's source, and `behaviour` what is known of its model at a small size."""

    def __init__(
        self, program: Program, stated: str, device: Device, tf32: bool, behaviour: Mapping[str, Any]
    ) -> None:
        self._program, self._stated, self._device, self._tf32 = program, stated, device, tf32
        self._behaviour = {key: behaviour[key] for key in ("overwritten", "keeps_state")}
        self.deadline = math.inf

    def solution(self, given: OwnInput) -> Solution:
        origin = origin_of(with_constants(self._stated, given.sizes), given.builds_on, given.runs_on)
        origin |= self._behaviour
        return solution_at(self._program, self._stated, given.sizes, origin=origin, copies=given.copies)

    def tensors(self, given: OwnInput) -> list[torch.Tensor]:
        with kb.on_device(given.runs_on):
            problem = kb.execute_problem(with_constants(self._stated, given.sizes))
        inputs = [
            x.to(given.runs_on) for x in kb.tensors_in(kb.draw_inputs(problem, given.seed, given.runs_on))
        ]
        with kb.seeded(given.seed, given.runs_on):
            for index, (low, high) in given.ranges.items():
                inputs[index].uniform_(low, high)
        return inputs

    def run(self, given: OwnInput) -> Outcome:
        outcome, shapes = Outcome(given), shapes_of(with_constants(self._stated, given.sizes))
        is_large = given.runs_on == "cuda" and max(shapes.elements, shapes.largest) > _LARGE
        with reserved(self._device, shapes) if is_large else contextlib.nullcontext():
            try:
                with parameters.using(given.parameters):
                    self._compare(outcome, shapes.work + shapes.products)
            except Exception as error:  # its traceback holds the tensors, which must be freed here
                if isinstance(error, Halted) or not cannot_judge(error):
                    raise
                outcome.cannot_run = outcome.exceeds_device = True
                outcome.detail = str(error) if isinstance(error, DeviceError) else describe(error)
            finally:
                if is_large:
                    initial_model.cache_clear()
        return outcome

    def _compare(self, outcome: Outcome, work: int) -> None:
        solution, inputs = self.solution(outcome.input), self.tensors(outcome.input)
        names, before = input_names(solution.origin), [*map(_checksum, inputs)]
        outcome.inputs = [InputSummary.of(name, x) for name, x in zip(names, inputs, strict=False)]
        runner = CandidateRunner(solution, self._device)
        runner.work, runner.deadline = work, self.deadline
        try:
            result, outcome.trace = runner(inputs, RunOptions(sanitize=True))
        except BaseException as error:
            failure = failure_of(error, solution)
            outcome.cannot_run = failure.symptom is Symptom.EXCEPTION
            outcome.symptom, outcome.detail = None if outcome.cannot_run else failure.symptom, failure.detail
            outcome.severity = UNBOUNDED
            return
        finally:
            outcome.kernels = frozenset(runner.kernels)
            outcome.pairing = next(iter(solution.found), outcome.pairing)
        del runner
        self._device.release()
        if changed := [
            name for name, x, old in zip(names, inputs, before, strict=False) if _checksum(x) != old
        ]:
            return _fails(outcome, Symptom.CHANGED_INPUT, f"it writes to {changed[0]}")
        if outcome.trace.stray_write:
            return _fails(outcome, Symptom.STRAY_WRITE, "it writes outside its tensors")
        reference = Reference({**solution.origin, "varied": outcome.pairing.varied_in_model})

        def expected(within: contextlib.AbstractContextManager[Any]) -> tuple[torch.Tensor, ...]:
            own = [x.clone() if i in self._behaviour["overwritten"] else x for i, x in enumerate(inputs)]
            model = reference.model(torch.float32)
            with within:
                return reference.run(model, own)

        return self._judge(outcome, as_tuple(result), expected)

    def _judge(self, outcome: Outcome, actual: Sequence[Any], expected: Callable[..., Any]) -> None:
        wanted = expected(contextlib.nullcontext())
        if len(actual) != len(wanted) or not all(isinstance(y, torch.Tensor) for y in actual):
            return _fails(outcome, Symptom.WRONG_SHAPE, "it does not return as many tensors as Model does")
        for number, (got, right) in enumerate(zip(actual, wanted, strict=True)):
            name = f"output{number or ''}"
            if type(got) not in (torch.Tensor, torch.nn.Parameter):
                return _fails(outcome, Symptom.WRONG_TYPE, "it returns a subclass of Tensor")
            if (got.shape, got.dtype) != (right.shape, right.dtype):
                forms = (f"{y.dtype} of shape {tuple(y.shape)}" for y in (got, right))
                return _fails(outcome, Symptom.WRONG_SHAPE, "{} is {}, and not {}".format(name, *forms))
            found = _difference(got.detach(), right)
            floor = (_TF32_TOLERANCE if self._tf32 else BENCHMARK_TOLERANCE) * right.is_floating_point()
            limits = (floor, floor)
            if not found.broken and max(found.norm, found.largest) > floor:
                for seed in range(2):
                    moved = expected(RoundingErrors(torch.finfo(torch.float32).eps, self._tf32, seed))[number]
                    noise = _difference(moved, right)
                    limits = max(limits[0], MARGIN * noise.norm), max(limits[1], MARGIN * noise.largest)
                    del moved
            outcome.output_sizes.append(found.size if limits[1] < 1 else 0.0)
            outcome.limits.append(limits)
            outcome.error = max(outcome.error, error := max(found.norm, found.largest))
            outcome.outputs.append(_worst_element(name, got, right, found, limits[1]))
            if found.broken:
                is_poison = found.poisoned == found.broken
                state = "still hold poison" if is_poison else "are NaN or infinite"
                detail = f"{found.broken} of {got.numel()} elements of {name} {state}"
                return _fails(outcome, Symptom.UNWRITTEN if is_poison else Symptom.NON_FINITE, detail)
            # An output that is nothing but rounding errors is held to the benchmark's absolute tolerance.
            is_near = found.size < BENCHMARK_TOLERANCE > found.largest * max(found.size, 1e-24)
            is_noise = is_near and (limits[1] >= 1 or not found.size)
            if not is_noise and (found.norm > limits[0] or found.largest > limits[1]):
                if not right.is_floating_point():
                    return _fails(outcome, Symptom.WRONG_VALUES, f"{name} differs from the reference")
                return _fails(
                    outcome, Symptom.WRONG_VALUES, f"{name} is off by {error:.1e} of its size", error
                )
            outcome.is_blind |= limits[0] >= 1 and not is_noise
        return None


def _fails(outcome: Outcome, symptom: Symptom, detail: str, severity: float = UNBOUNDED) -> None:
    outcome.symptom, outcome.detail, outcome.severity = symptom, detail, min(severity, UNBOUNDED)


def _worst_element(
    name: str, got: torch.Tensor, right: torch.Tensor, found: _Difference, limit: float
) -> WorstElement:
    index, rest = list[int](), found.worst
    for size in reversed(right.shape):
        rest, place = divmod(rest, size)
        index.insert(0, place)
    expected, actual = (as_number(float(y[tuple(index)])) for y in (right, got))
    error = None if found.broken else min(found.largest, UNBOUNDED)
    return WorstElement(
        name=name, index=index, expected=expected, actual=actual, error=error, limit=min(limit, UNBOUNDED)
    )
