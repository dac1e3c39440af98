"""How far an output is from the reference, beyond what rounding it to its dtype explains."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from mutkern.corpus.domain import Tensor
from mutkern.corpus.problem import Precision
from mutkern.model import UNBOUNDED

# For each output, relative to the reference: the error's norm, its largest element, and its signed bias.
Errors = tuple[float, ...]
MEASURES = 3
LARGEST = 1

# An error far below a narrow output's spacing flips its rounding so seldom that the noise would often
# miss it. So the floor is this share of the spacing, and a fault must exceed 1/16 of it.
_SHARE_OF_SPACING = 2.0**-7
# One rounding that every element shares is a bias of half an epsilon. A fault must exceed two of those.
_SHARE_OF_EPSILON = 2.0**-3
_NARROW_ARITHMETIC = 2.0**-10


def worst_of(runs: Iterable[Errors]) -> Errors:
    return tuple(map(max, zip(*runs, strict=True)))


def ratio_to(errors: Errors, noise: Errors) -> float:
    return max(error / limit for error, limit in zip(errors, noise, strict=True))


def floors(spec: Tensor, precision: Precision) -> Errors:
    """The least noise of each measure."""
    if spec.compare_by:
        rounding = 0.0
    elif spec.quantised:
        rounding = _SHARE_OF_SPACING / torch.iinfo(spec.dtype).max
    elif spec.dtype.is_floating_point:
        rounding = torch.finfo(spec.dtype).eps * (_SHARE_OF_SPACING if _is_narrow(spec) else 0.5)
    else:  # an exact integer has no rounding to hide behind
        return (1 / UNBOUNDED,) * MEASURES
    floor = max(precision.epsilon, rounding)
    if is_tested_for_bias(spec, precision):
        return floor, floor, max(precision.epsilon, torch.finfo(spec.dtype).eps) * _SHARE_OF_EPSILON
    return floor, floor, floor


def errors(spec: Tensor, precision: Precision, output: torch.Tensor, wanted: torch.Tensor) -> Errors:
    actual = output.double()
    least = _least_size(output.dtype, spec)
    largest = max(float(wanted.abs().max()), least)
    difference, unit = (actual - wanted) / largest, wanted / largest
    norm = max(float(unit.norm()), least / largest * unit.numel() ** 0.5)
    bias = abs(float((difference * unit).sum())) / norm**2 if is_tested_for_bias(spec, precision) else 0.0
    excess = difference.abs()
    if _is_narrow(spec):
        excess = (excess - _half_spacing(spec, torch.minimum(actual.abs(), wanted.abs())) / largest).clamp(
            min=0
        )
    return float(excess.norm()) / norm, float(excess.max()), bias


def _is_narrow(spec: Tensor) -> bool:
    return not spec.compare_by and (
        spec.quantised or (spec.dtype.is_floating_point and spec.dtype.itemsize <= 2)
    )


def is_tested_for_bias(spec: Tensor, precision: Precision) -> bool:
    """Narrow arithmetic errs a lot but averages out, so a bias shows what the other measures cannot."""
    is_real = spec.dtype.is_floating_point and spec.dtype.itemsize > 1 and not spec.compare_by
    return is_real and precision.epsilon >= _NARROW_ARITHMETIC


def _half_spacing(spec: Tensor, sizes: torch.Tensor) -> torch.Tensor | float:
    if spec.quantised:
        return 0.5
    format = torch.finfo(spec.dtype)
    power = (sizes.view(torch.int64) & 0x7FF << 52).view(torch.float64)
    return power.clamp(min=format.tiny) * format.eps / 2


def _least_size(dtype: torch.dtype, spec: Tensor) -> float:
    """Below this, an output's error is that of underflow, which a correct kernel may flush to zero."""
    if not dtype.is_floating_point:
        return 1.0
    working = torch.finfo(torch.float64 if spec.dtype == torch.float64 else torch.float32)
    return max(working.tiny / working.eps**2, torch.finfo(dtype).tiny)
