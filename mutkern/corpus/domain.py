"""The legal domain: the sizes, values and layouts on which an implementation must be right."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from mutkern.errors import MutkernError

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Dim:
    """Any integer from `low` to `high` that `multiple_of` divides. The search aims at the edges of `tile`."""

    low: int
    high: int
    _: KW_ONLY
    tile: int | None = None
    multiple_of: int = 1

    def __post_init__(self) -> None:
        numbers = (self.low, self.high, self.multiple_of, 1 if self.tile is None else self.tile)
        if not all(isinstance(n, int) and n >= 1 for n in numbers) or self.low > self.high:
            raise MutkernError(f"{self} needs positive integers, with low <= high")
        if self.low % self.multiple_of or self.high % self.multiple_of:
            raise MutkernError(f"{self}: low and high must be multiples of {self.multiple_of}")

    def nearest(self, size: int) -> int:
        """The legal size at or just above `size`, or the largest."""
        return min(max(-(-size // self.multiple_of) * self.multiple_of, self.low), self.high)


@dataclass(frozen=True)
class Range:
    """Every element lies from `low` to `high`, both included."""

    low: float
    high: float

    def __post_init__(self) -> None:
        bounds = (self.low, self.high)
        if not all(isinstance(b, int | float) and math.isfinite(b) for b in bounds) or self.low > self.high:
            raise MutkernError(f"{self} needs finite numbers, with low <= high")

    def realise(self, amplitudes: Floats, dtype: torch.dtype) -> torch.Tensor:
        """Amplitude 0 gives the legal value nearest zero, and 1 and -1 the ends. A range on one side of
        zero has one far end, which both signs reach."""
        least = min(max(0.0, self.low), self.high)
        up, down = self.high - least, self.low - least
        values = least + np.abs(amplitudes) * np.where(amplitudes >= 0, up or down, down or up)
        if not dtype.is_floating_point:
            return torch.from_numpy(np.rint(values).clip(math.ceil(self.low), math.floor(self.high))).to(
                dtype
            )
        low, high = self.representable(dtype)
        return _rounded(values.clip(low, high), dtype)

    def representable(self, dtype: torch.dtype) -> tuple[float, float]:
        """The ends, moved inwards to values that a floating-point dtype holds."""
        ends = torch.tensor([self.low, self.high], dtype=torch.float64)
        rounded = ends.to(dtype)
        outside = (rounded.double() - ends) * torch.tensor([-1, 1]) > 0
        if outside.any():
            inwards = torch.tensor([math.inf, -math.inf], dtype=dtype)
            rounded = torch.where(outside, rounded.nextafter(inwards), rounded)
        return float(rounded[0]), float(rounded[1])


@dataclass(frozen=True)
class UnitRows:
    """Every vector along the last axis has length 1, to within rounding."""

    def realise(self, amplitudes: Floats, dtype: torch.dtype) -> torch.Tensor:
        rows = amplitudes.copy()
        rows[..., 0] = np.where(rows.any(axis=-1), rows[..., 0], 1.0)
        # Unlike sum, cumsum adds in the same order on every processor.
        return _rounded(rows / np.sqrt(np.cumsum(rows * rows, axis=-1)[..., -1:]), dtype)


def _rounded(values: Floats, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.from_numpy(np.array(values))
    # Versions of torch differ on whether float64 goes to 16 bits in one step or two.
    return tensor if dtype == torch.float64 else tensor.float().to(dtype)


@dataclass(frozen=True)
class Tensor:
    """An input or output. `shape` is dimension names or sizes, as in "B T 4". An input needs `values`,
    and may have any strides unless it is `contiguous`."""

    shape: str
    values: Range | UnitRows | None = None
    _: KW_ONLY
    dtype: torch.dtype = torch.float32
    contiguous: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.shape, str):
            raise MutkernError(f'a shape is a string of dimension names, such as "B T"; got {self.shape!r}')
        if not isinstance(self.values, Range | UnitRows | None):
            raise MutkernError(f"values must be Range(low, high) or UnitRows(); got {self.values!r}")
        if not isinstance(self.dtype, torch.dtype) or self.dtype.is_complex:
            raise MutkernError(f"dtype must be a real torch dtype; got {self.dtype!r}")
        if isinstance(self.values, UnitRows) and not (self.dtype.is_floating_point and self.axes):
            raise MutkernError("UnitRows needs a floating-point tensor with at least one axis")

    @property
    def axes(self) -> list[str]:
        return self.shape.split()

    def sizes(self, dims: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(int(axis) if axis.isdigit() else dims[axis] for axis in self.axes)
