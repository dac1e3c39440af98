"""The error measure: how far an output is from the reference, beyond what rounding to its dtype explains.

The judge, `mutkern.testing` and emitted checkers all measure errors with `relative_errors`, and differ only
in their limits. An emitted checker holds a copy of that function and of what it calls, so those may use
nothing but torch.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch

from mutkern.corpus.domain import Tensor
from mutkern.corpus.problem import Precision
from mutkern.model import UNBOUNDED

ERROR_NAMES = ("norm", "largest", "bias")
# Those three numbers for one output, or for several outputs one after the other.
Errors = tuple[float, ...]
MEASURES = len(ERROR_NAMES)
LARGEST = ERROR_NAMES.index("largest")

# An error far below the spacing of a low-precision output changes the rounded result so seldom that the
# measured noise would often be zero. So the floor is this fraction of the spacing. With the judge's margin
# of 8, a fault must exceed 1/16 of the spacing.
_FRACTION_OF_SPACING = 2.0**-7
# One rounding that all elements share is a bias of half an epsilon. A fault must exceed twice that.
_FRACTION_OF_EPSILON = 2.0**-3
# Arithmetic with at least this epsilon has low precision: tf32, float16 and bfloat16.
_LOW_PRECISION_EPSILON = 2.0**-10


def worst_of(runs: Iterable[Errors]) -> Errors:
    """Returns the largest value of each error over several runs."""
    return tuple(map(max, zip(*runs, strict=True)))


def ratio_to(errors: Errors, noise: Errors) -> float:
    """Returns the largest factor by which an error exceeds its noise."""
    return max(error / limit for error, limit in zip(errors, noise, strict=True))


def floors(spec: Tensor, precision: Precision) -> Errors:
    """Returns the smallest noise that is assumed for each error of an output, however exact the originals."""
    if spec.compare_by:
        rounding = 0.0
    elif spec.quantised:
        rounding = _FRACTION_OF_SPACING / torch.iinfo(spec.dtype).max
    elif spec.dtype.is_floating_point:
        rounding = torch.finfo(spec.dtype).eps * (_FRACTION_OF_SPACING if forgives_rounding(spec) else 0.5)
    else:  # other integers must be exact
        return (1 / UNBOUNDED,) * MEASURES
    floor = max(precision.epsilon, rounding)
    if is_tested_for_bias(spec, precision):
        return floor, floor, max(precision.epsilon, torch.finfo(spec.dtype).eps) * _FRACTION_OF_EPSILON
    return floor, floor, floor


def errors(spec: Tensor, precision: Precision, output: torch.Tensor, wanted: torch.Tensor) -> Errors:
    """Measures a declared output against the float64 reference. The bias is 0 where it is not tested."""
    norm, largest, bias = relative_errors(output, wanted, spec.dtype, forgives_rounding(spec))
    return norm, largest, bias if is_tested_for_bias(spec, precision) else 0.0


def relative_errors(
    output: torch.Tensor, wanted: torch.Tensor, dtype: torch.dtype, forgive_rounding: bool
) -> tuple[float, float, float]:
    """Returns the norm, the largest element and the bias of the error, each relative to `wanted`.

    `wanted` is in float64, and `dtype` is the type that the kernel returns. With `forgive_rounding`, the
    first two count only the part of each element's error that rounding to `dtype` does not explain.
    """
    actual, least = output.double(), 1.0
    if not wanted.numel():
        return 0.0, 0.0, 0.0
    if not (finite := wanted.isfinite()).all():
        if wrongly_non_finite(actual, wanted).any():
            return math.inf, math.inf, math.inf
        actual, wanted = actual.where(finite, 0.0), wanted.where(finite, 0.0)
    if output.is_floating_point():
        # A correct kernel may flush values below this size to zero.
        working = torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32)
        least = max(working.tiny / working.eps**2, torch.finfo(output.dtype).tiny)
    largest = max(float(wanted.abs().max()), least)
    difference, unit = (actual - wanted) / largest, wanted / largest
    norm = max(float(unit.norm()), least / largest * unit.numel() ** 0.5)
    excess = difference.abs()
    if forgive_rounding:
        rounding = spacing(dtype, torch.minimum(actual.abs(), wanted.abs())) / 2
        excess = (excess - rounding / largest).clamp(min=0)
    return float(excess.norm()) / norm, float(excess.max()), abs(float((difference * unit).sum())) / norm**2


def wrongly_non_finite(output: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Flags the elements where one of the two is NaN or infinite, and the other is not the same."""
    actual = output.double()
    return ~((actual.isfinite() & wanted.isfinite()) | (actual == wanted) | (actual.isnan() & wanted.isnan()))


def distances(output: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Returns each element's absolute error. An infinity or NaN is either exact or infinitely far off."""
    plain = (output.double() - wanted).abs().nan_to_num(0.0, math.inf)
    return plain.masked_fill(wrongly_non_finite(output, wanted), math.inf)


def allclose_tolerance(output: torch.Tensor, wanted: torch.Tensor) -> float:
    """Returns the least t at which `allclose(output, wanted, rtol=t, atol=t)` holds."""
    ratios = distances(output, wanted) / (1 + wanted.abs().nan_to_num(0.0, 0.0))
    return min(float(ratios.max()), UNBOUNDED) if ratios.numel() else 0.0


def spacing(dtype: torch.dtype, sizes: torch.Tensor) -> torch.Tensor:
    """Returns the distance between neighbouring values of `dtype` at these magnitudes, in float64."""
    if not dtype.is_floating_point:
        return torch.ones_like(sizes, dtype=torch.float64)
    power_of_two = (sizes.double().view(torch.int64) & 0x7FF << 52).view(torch.float64)
    return power_of_two.clamp(min=torch.finfo(dtype).tiny) * torch.finfo(dtype).eps


def is_low_precision(dtype: torch.dtype) -> bool:
    """Tells whether this is a floating-point type of 16 bits or fewer."""
    return dtype.is_floating_point and dtype.itemsize <= 2


def is_exact(spec: Tensor) -> bool:
    """Tells whether an output holds integers that must equal the reference's."""
    return not (spec.dtype.is_floating_point or spec.quantised or spec.compare_by)


def forgives_rounding(spec: Tensor) -> bool:
    """Tells whether an output is rounded so coarsely that the rounding would hide errors of arithmetic."""
    return not spec.compare_by and (spec.quantised or is_low_precision(spec.dtype))


def is_tested_for_bias(spec: Tensor, precision: Precision) -> bool:
    """Tells whether the bias of an output counts as an error.

    Low-precision arithmetic makes large errors that average out, so there a bias reveals faults that the
    other two errors cannot.
    """
    is_real = spec.dtype.is_floating_point and spec.dtype.itemsize > 1 and not spec.compare_by
    return is_real and precision.epsilon >= _LOW_PRECISION_EPSILON
