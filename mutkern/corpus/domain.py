"""The legal domain: the sizes, values and layouts on which an implementation must be right."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass

import torch

from mutkern.corpus import sizes
from mutkern.corpus.values import Integers, Offsets, UnitRows, Values, formulas_of
from mutkern.errors import MutkernError


@dataclass(frozen=True)
class Dim:
    """A dimension, whose size is any multiple of `multiple_of` from `low` to `high`.

    `tile` is the kernels' tile size along it. The witness search tries sizes around its multiples.
    """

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
        """Rounds `size` up to a legal size, or down to the largest one."""
        return min(max(-(-size // self.multiple_of) * self.multiple_of, self.low), self.high)


@dataclass(frozen=True)
class Tensor:
    """An input or output of a problem. `shape` lists dimension names, sizes or formulas, as in "B T+1 4".

    An input needs `values`, and may have any strides unless it is `contiguous`. An integer output must be
    exact, unless it is `quantised`, which means that it is the reference's real number after rounding.

    Some outputs have several correct values, such as the indices of the largest scores if there are ties.
    Then `compare_by(output, *inputs)` maps the output to real numbers, which are compared instead.
    """

    shape: str
    values: Values | None = None
    _: KW_ONLY
    dtype: torch.dtype = torch.float32
    contiguous: bool = False
    quantised: bool = False
    compare_by: Callable[..., torch.Tensor] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.shape, str):
            raise MutkernError(f'a shape is a string of dimension names, such as "B T"; got {self.shape!r}')
        for axis in self.axes:
            sizes.names_in(axis)
        if not isinstance(self.values, Values | None):
            raise MutkernError(
                "values must be Range(low, high), UnitRows(), Integers(low, high), Offsets(total) "
                f"or Custom(make); got {self.values!r}"
            )
        if not isinstance(self.dtype, torch.dtype) or self.dtype.is_complex:
            raise MutkernError(f"dtype must be a real torch dtype; got {self.dtype!r}")
        if isinstance(self.values, UnitRows) and not (self.dtype.is_floating_point and self.axes):
            raise MutkernError("UnitRows needs a floating-point tensor with at least one axis")
        if self.dtype.is_floating_point and (self.quantised or isinstance(self.values, Integers | Offsets)):
            raise MutkernError(f"Integers, Offsets and quantised need an integer dtype, not {self.dtype}")
        if not (self.compare_by is None or callable(self.compare_by)):
            raise MutkernError(f"compare_by must be a function; got {self.compare_by!r}")

    @property
    def axes(self) -> list[str]:
        return self.shape.split()

    @property
    def dims(self) -> list[str]:
        """The dimensions on which the shape and the legal values depend."""
        formulas = (*self.axes, *formulas_of(self.values))
        return [name for formula in formulas for name in sizes.names_in(formula)]

    def sizes(self, dims: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(sizes.evaluate(axis, dims) for axis in self.axes)
