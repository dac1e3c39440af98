"""The legal values of an input. Each kind maps amplitudes from -1 to 1 onto its values."""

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

_PADDED_BELOW = -0.75


@dataclass(frozen=True)
class Range:
    """Every element lies from `low` to `high`, both included."""

    low: float
    high: float

    def __post_init__(self) -> None:
        bounds = (self.low, self.high)
        if not all(isinstance(b, int | float) and math.isfinite(b) for b in bounds) or self.low > self.high:
            raise MutkernError(f"{self} needs finite numbers, with low <= high")

    def realise(self, amplitudes: Floats, dtype: torch.dtype, dims: Dims) -> torch.Tensor:
        """Amplitude 0 gives the legal value nearest zero, and 1 and -1 the ends. A range on one side of
        zero has one far end, which both signs reach."""
        least = min(max(0.0, self.low), self.high)
        up, down = self.high - least, self.low - least
        values = least + np.abs(amplitudes) * np.where(amplitudes >= 0, up or down, down or up)
        if not dtype.is_floating_point:
            return _rounded(np.rint(values).clip(math.ceil(self.low), math.floor(self.high)), dtype)
        return _rounded(values.clip(*representable(self.low, self.high, dtype)), dtype)


@functools.cache
def representable(low: float, high: float, dtype: torch.dtype) -> tuple[float, float]:
    """The ends, moved inwards to values that a floating-point dtype holds."""
    if dtype.itemsize == 1:  # torch has no nextafter for these
        every = torch.arange(256, dtype=torch.uint8).view(dtype).double()
        legal = every[(every >= low) & (every <= high)]
        return float(legal.min()), float(legal.max())
    ends = torch.tensor([low, high], dtype=torch.float64)
    rounded = ends.to(dtype)
    outside = (rounded.double() - ends) * torch.tensor([-1, 1]) > 0
    if outside.any():
        inwards = torch.tensor([math.inf, -math.inf], dtype=dtype)
        rounded = torch.where(outside, rounded.nextafter(inwards), rounded)
    return float(rounded[0]), float(rounded[1])


@dataclass(frozen=True)
class UnitRows:
    """Every vector along the last axis has length 1, to within rounding."""

    def realise(self, amplitudes: Floats, dtype: torch.dtype, dims: Dims) -> torch.Tensor:
        rows = amplitudes.copy()
        rows[..., 0] = np.where(rows.any(axis=-1), rows[..., 0], 1.0)
        # Unlike sum, cumsum adds in the same order on every processor.
        return _rounded(rows / np.sqrt(np.cumsum(rows * rows, axis=-1)[..., -1:]), dtype)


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
        count, needed = high - low + 1, amplitudes.shape[-1] if self.distinct else 1
        if count < needed:
            raise MutkernError(f"{self} has fewer than {needed} values with {dict(dims)}")
        floor = -1.0 if self.padding is None else _PADDED_BELOW
        choices = count - needed + 1
        values = np.floor((amplitudes - floor) / (1 - floor) * choices).clip(0, choices - 1)
        if self.distinct:  # adding each element's rank in its row keeps their order and parts them
            values += amplitudes.argsort(axis=-1, kind="stable").argsort(axis=-1, kind="stable")
        return _rounded(np.where(amplitudes < floor, self.padding or 0, low + values), dtype)

    def amplitudes(self, values: NDArray[np.int64], dims: Dims) -> Floats:
        """Those that would give about these values."""
        low, high = sizes.evaluate(self.low, dims), sizes.evaluate(self.high, dims)
        floor = -1.0 if self.padding is None else _PADDED_BELOW
        shares = (values.astype(np.float64) - low + 0.5) / (high - low + 1)
        return np.where(values == self.padding, -1.0, floor + shares.clip(0, 1) * (1 - floor))


@dataclass(frozen=True)
class Offsets:
    """Where packed sequences start and end: sorted, from 0 to `total`. A sequence may be empty."""

    total: int | str

    def __post_init__(self) -> None:
        sizes.names_in(self.total)

    def realise(self, amplitudes: Floats, dtype: torch.dtype, dims: Dims) -> torch.Tensor:
        total = sizes.evaluate(self.total, dims)
        offsets = np.floor((amplitudes + 1) / 2 * (total + 1)).clip(0, total)
        offsets[..., 0], offsets[..., -1] = 0, total
        return _rounded(np.sort(offsets, axis=-1), dtype)


@dataclass(frozen=True)
class Custom:
    """Whatever `make` returns for a float64 tensor of the input's shape with elements from -1 to 1."""

    make: Callable[[torch.Tensor], torch.Tensor]

    def realise(self, amplitudes: Floats, dtype: torch.dtype, dims: Dims) -> torch.Tensor:
        try:
            made = self.make(torch.from_numpy(np.array(amplitudes)))
        except Exception as error:
            raise MutkernError(f"the function of a Custom(...) input fails: {error!r}") from None
        if not isinstance(made, torch.Tensor) or made.shape != amplitudes.shape:
            raise MutkernError("the function of a Custom(...) input must return a tensor of the same shape")
        return made if made.dtype == dtype else _rounded(made.double().numpy(), dtype)


Values: TypeAlias = Range | UnitRows | Integers | Offsets | Custom


def formulas_of(values: Values | None) -> tuple[int | str, ...]:
    if isinstance(values, Integers):
        return values.low, values.high
    return (values.total,) if isinstance(values, Offsets) else ()


def _rounded(values: Floats, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.from_numpy(np.array(values))
    # Versions of torch differ on whether float64 goes to 16 bits in one step or two.
    return tensor.float().to(dtype) if dtype.is_floating_point and dtype.itemsize < 8 else tensor.to(dtype)
