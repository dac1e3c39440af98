"""The legal values of an input. Each kind has `realise`, which maps amplitudes from -1 to 1 to its values.

An emitted checker holds a copy of `between`, `integers` and `offsets`, so those may use nothing but torch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from mutkern.corpus import sizes
from mutkern.errors import MutkernError

Floats = NDArray[np.float64]
Dims = Mapping[str, int]

ValueMap = Callable[[torch.Tensor], torch.Tensor]

# If an index may be padding, the amplitudes below this one become padding.
PADDED_BELOW = -0.75


def between(low: float, high: float) -> ValueMap:
    """Maps 0 to the value nearest zero, and -1 and 1 to the ends. If all have one sign, to the far end."""
    least = min(max(0, low), high)
    up, down = high - least, low - least
    return lambda x: (least + torch.where(x >= 0, x * (up or down), -x * (down or up))).clamp(low, high)


def integers(low: int, high: int, padding: int | None = None, distinct: bool = False) -> ValueMap:
    """Maps amplitudes to integers from `low` to `high`, or to `padding`."""

    def legal(x: torch.Tensor) -> torch.Tensor:
        start = -1 if padding is None else PADDED_BELOW
        choices = high - low + 1 - (x.shape[-1] - 1 if distinct else 0)
        values = ((x - start) / (1 - start) * choices).floor().clamp(0, choices - 1)
        if distinct:  # adding each element's rank in its row keeps their order, and separates equal ones
            values += x.argsort(stable=True).argsort(stable=True)
        return torch.where(x < start, padding or 0, low + values)

    return legal


def offsets(total: int) -> ValueMap:
    """Maps amplitudes to sorted offsets from 0 to `total`."""

    def legal(x: torch.Tensor) -> torch.Tensor:
        ends = ((x + 1) / 2 * (total + 1)).floor().clamp(0, total)
        ends[..., 0], ends[..., -1] = 0, total
        return ends.sort().values

    return legal


@dataclass(frozen=True)
class Range:
    """Every element lies from `low` to `high`, both included."""

    low: float
    high: float

    def __post_init__(self) -> None:
        bounds = (self.low, self.high)
        if not all(isinstance(b, int | float) and math.isfinite(b) for b in bounds) or self.low > self.high:
            hint = ". Declare infinities with Tensor(..., non_finite=)" * (
                math.inf in bounds or -math.inf in bounds
            )
            raise MutkernError(f"{self} needs finite numbers, with low <= high{hint}")

    def realise(self, amplitudes: Floats, dtype: torch.dtype, dims: Dims) -> torch.Tensor:
        values = between(float(self.low), float(self.high))(_tensor(amplitudes))
        if not dtype.is_floating_point:
            least, most = float(math.ceil(self.low)), float(math.floor(self.high))
            return rounded(values.round().clamp(least, most), dtype)
        return rounded(values.clamp(*representable(self.low, self.high, dtype)), dtype)


@functools.cache
def representable(low: float, high: float, dtype: torch.dtype) -> tuple[float, float]:
    """Returns the ends of a range, moved inwards to values that a floating-point dtype can hold."""
    if dtype.itemsize == 1:  # torch has no nextafter for these
        every = torch.arange(256, dtype=torch.uint8).view(dtype).double()
        legal = every[(every >= low) & (every <= high)]
        return float(legal.min()), float(legal.max())
    ends = torch.tensor([low, high], dtype=torch.float64)
    held = ends.to(dtype)
    outside = (held.double() - ends) * torch.tensor([-1, 1]) > 0
    if outside.any():
        inwards = torch.tensor([math.inf, -math.inf], dtype=dtype)
        held = torch.where(outside, held.nextafter(inwards), held)
    return float(held[0]), float(held[1])


@dataclass(frozen=True)
class UnitRows:
    """Every vector along the last axis has length 1, to within rounding."""

    def realise(self, amplitudes: Floats, dtype: torch.dtype, dims: Dims) -> torch.Tensor:
        rows = amplitudes.copy()
        rows[..., 0] = np.where(rows.any(axis=-1), rows[..., 0], 1.0)
        # Unlike sum, cumsum adds in the same order on every processor. NumPy's sqrt is correctly rounded.
        return rounded(_tensor(rows / np.sqrt(np.cumsum(rows * rows, axis=-1)[..., -1:])), dtype)


@dataclass(frozen=True)
class Integers:
    """Indices or lengths from `low` to `high`, both included. Either may be a formula, such as "N-1".

    Any element may instead be `padding`. With `distinct`, none occurs twice along the last axis.
    """

    low: int | str
    high: int | str
    _: KW_ONLY
    padding: int | None = None
    distinct: bool = False

    def __post_init__(self) -> None:
        for bound in (self.low, self.high):
            sizes.names_in(bound)

    def realise(self, amplitudes: Floats, dtype: torch.dtype, dims: Dims) -> torch.Tensor:
        low, high = sizes.evaluate(self.low, dims), sizes.evaluate(self.high, dims)
        if high - low + 1 < (needed := amplitudes.shape[-1] if self.distinct else 1):
            raise MutkernError(f"{self} has fewer than {needed} values with {dict(dims)}")
        return rounded(integers(low, high, self.padding, self.distinct)(_tensor(amplitudes)), dtype)

    def amplitudes(self, values: NDArray[np.int64], dims: Dims) -> Floats:
        """Returns amplitudes that `realise` would map to about these values."""
        low, high = sizes.evaluate(self.low, dims), sizes.evaluate(self.high, dims)
        floor = -1.0 if self.padding is None else PADDED_BELOW
        shares = (values.astype(np.float64) - low + 0.5) / (high - low + 1)
        return np.where(values == self.padding, -1.0, floor + shares.clip(0, 1) * (1 - floor))


@dataclass(frozen=True)
class Offsets:
    """Where packed sequences start and end: sorted, from 0 to `total`. A sequence may be empty."""

    total: int | str

    def __post_init__(self) -> None:
        sizes.names_in(self.total)

    def realise(self, amplitudes: Floats, dtype: torch.dtype, dims: Dims) -> torch.Tensor:
        return rounded(offsets(sizes.evaluate(self.total, dims))(_tensor(amplitudes)), dtype)


@dataclass(frozen=True)
class Custom:
    """Values made by your own function. `make` gets a float64 tensor of the input's shape, from -1 to 1."""

    make: Callable[[torch.Tensor], torch.Tensor]

    def realise(self, amplitudes: Floats, dtype: torch.dtype, dims: Dims) -> torch.Tensor:
        try:
            made = self.make(_tensor(amplitudes))
        except Exception as error:
            raise MutkernError(f"the function of a Custom(...) input fails: {error!r}") from None
        if not isinstance(made, torch.Tensor) or made.shape != amplitudes.shape:
            raise MutkernError("the function of a Custom(...) input must return a tensor of the same shape")
        return made if made.dtype == dtype else rounded(made.double(), dtype)


Values: TypeAlias = Range | UnitRows | Integers | Offsets | Custom


def formulas_of(values: Values | None) -> tuple[int | str, ...]:
    """Returns the bounds of these legal values that may depend on the dimensions."""
    if isinstance(values, Integers):
        return values.low, values.high
    return (values.total,) if isinstance(values, Offsets) else ()


def _tensor(values: Floats) -> torch.Tensor:
    return torch.from_numpy(np.array(values))


def rounded(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # Versions of torch differ on whether float64 goes to 16 bits in one step or two.
    return tensor.float().to(dtype) if dtype.is_floating_point and dtype.itemsize < 8 else tensor.to(dtype)
