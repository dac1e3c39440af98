"""What a call returned or changed, kept small enough to store, and how far a variant's is from it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch

from mutkern.audit import arrays
from mutkern.model import UNBOUNDED, Symptom
from mutkern.witness.measure import allclose_tolerance


@dataclass(frozen=True)
class Answer:
    """One output of one call. Of a large one it holds a sample, and a fault outside that stays undecided."""

    form: str  # its shape and dtype
    values: torch.Tensor
    is_finite: bool  # all of it, and not only the sample

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Answer:
        is_finite = True
        if tensor.is_floating_point() and tensor.numel():
            extremes = (tensor.half() if tensor.element_size() == 1 else tensor).aminmax()
            is_finite = all(math.isfinite(float(x)) for x in extremes)
        return cls(f"{tensor.dtype} {tuple(tensor.shape)}", arrays.sample(tensor), is_finite)


def largest(values: torch.Tensor) -> float:
    return float(values.double().nan_to_num(0, 0, 0).abs().max()) if values.numel() else 0.0


def unwritten(ordinary: Answer, poisoned: Answer | None) -> torch.Tensor:
    """The elements that the original leaves as it found them, which nobody can rely on."""
    values = ordinary.values.double()
    if poisoned is None or poisoned.form != ordinary.form:
        return values.isnan() | (values == 0)
    other = poisoned.values.double()
    return values.isnan() | other.isnan() if ordinary.values.is_floating_point() else values != other


def distances(actual: Answer, expected: Answer, ignored: torch.Tensor) -> torch.Tensor:
    """For each element, beyond one step of a narrow format: two right answers may round to either side."""
    dtype, got, wanted = expected.values.dtype, actual.values.double(), expected.values.double()
    distance = (got - wanted).abs()
    if dtype.is_floating_point and dtype.itemsize <= 2:
        limits = torch.finfo(dtype)
        distance -= torch.maximum(got.abs(), wanted.abs()).clamp(limits.tiny, limits.max) * limits.eps
    elif dtype in (torch.int8, torch.uint8):
        distance -= 1
    return distance.nan_to_num(math.inf, math.inf).clamp(min=0).masked_fill(ignored | (got == wanted), 0)


def compare(
    actual: Answer, expected: Answer, ignored: torch.Tensor, input_size: float
) -> tuple[Symptom | None, float]:
    """A symptom, if the answer is wrong whatever the noise, and its largest error relative to its size."""
    if actual.form != expected.form:
        return Symptom.WRONG_SHAPE, UNBOUNDED
    distance = distances(actual, expected, ignored)
    if distance.isinf().any() or (expected.is_finite and not actual.is_finite and not ignored.any()):
        return Symptom.NON_FINITE, UNBOUNDED
    if not distance.any():
        return None, 0.0
    size = largest(expected.values.double().masked_fill(ignored, 0))
    if not expected.values.is_floating_point():
        return None, float(distance.max()) / (max(size, 1) if expected.values.element_size() == 1 else 1)
    # An output this far below its inputs may be nothing but rounding, as the gradient of a softmax's sum is.
    rounding = 8 * min(torch.finfo(expected.values.dtype).eps, torch.finfo(torch.float32).eps)
    size = max(input_size if size < rounding * input_size else size, torch.finfo(torch.float32).tiny)
    return None, min(float(distance.max()) / size, UNBOUNDED)


def tolerance(actual: Answer, expected: Answer, ignored: torch.Tensor) -> float:
    """The least t at which `allclose(rtol=t, atol=t)` holds between the two, on the elements that count."""
    got, wanted = actual.values.double(), expected.values.double()
    differs = ~ignored & (got != wanted)
    return allclose_tolerance(got[differs], wanted[differs]) if differs.any() else 0.0


def rounding(answer: Answer) -> float:
    """The tolerance of `allclose` that an exact result needs once it is rounded to the answer's dtype."""
    size = largest(answer.values)
    return (
        torch.finfo(answer.values.dtype).eps / 2 * size / (1 + size)
        if answer.values.is_floating_point()
        else 0.0
    )


def worst_element(
    actual: Answer, expected: Answer, ignored: torch.Tensor, output: torch.Tensor
) -> tuple[tuple[int, ...], float, float]:
    at, places = int(distances(actual, expected, ignored).argmax()), arrays.sampled_places(output)
    index = np.unravel_index(at if isinstance(places, slice) else int(places[at]), output.shape)
    return tuple(map(int, index)), float(expected.values[at]), float(actual.values[at])
