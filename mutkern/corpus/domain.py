"""The legal domain: the sizes, values and layouts on which an implementation must be right."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import torch

from mutkern.corpus import sizes
from mutkern.corpus.values import Integers, Offsets, UnitRows, Values, formulas_of, rounded
from mutkern.errors import MutkernError


@dataclass(frozen=True)
class Dim:
    """A dimension, whose size is any multiple of `multiple_of` from `low` to `high`. `low` may be 0.

    `tile` is the kernels' tile size along it. The witness search tries sizes around its multiples.
    """

    low: int
    high: int
    _: KW_ONLY
    tile: int | None = None
    multiple_of: int = 1

    def __post_init__(self) -> None:
        numbers = (self.high, self.multiple_of, 1 if self.tile is None else self.tile)
        is_positive = all(isinstance(n, int) and n >= 1 for n in numbers)
        if not (is_positive and isinstance(self.low, int) and 0 <= self.low <= self.high):
            raise MutkernError(f"{self} needs positive integers, with 0 <= low <= high")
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

    An input may have any of several `dtypes`, and may be None if it is `optional`. `structure` maps its
    values to those of a special kind, as `torch.tril` does. An output that `updates` an input is written into
    it. Any tensor may have the `dtype_of` an input or argument, may hold the values in `non_finite`, and may
    exist only `when` an optional input is given or a flag is on.
    """

    shape: str
    values: Values | None = None
    _: KW_ONLY
    dtype: torch.dtype = torch.float32
    contiguous: bool = False
    quantised: bool = False
    compare_by: Callable[..., torch.Tensor] | None = None
    dtypes: Sequence[torch.dtype] = ()
    dtype_of: str = ""
    optional: bool = False
    when: str = ""
    updates: str = ""
    non_finite: Sequence[float] = ()
    structure: Callable[[torch.Tensor], torch.Tensor] | None = None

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
        for field in ("compare_by", "structure"):
            if not ((function := getattr(self, field)) is None or callable(function)):
                raise MutkernError(f"{field} must be a function; got {function!r}")
        for field in ("dtype_of", "when", "updates"):
            if not isinstance(name := getattr(self, field), str):
                raise MutkernError(f"{field} must be a name; got {name!r}")
        for field in ("dtypes", "non_finite"):
            if not isinstance(items := getattr(self, field), tuple | list):
                raise MutkernError(f"{field} must be a tuple; got {items!r}")
            object.__setattr__(self, field, tuple(items))
        if not all(isinstance(x, float) and not math.isfinite(x) for x in self.non_finite):
            raise MutkernError(f"non_finite takes math.inf, -math.inf and math.nan; got {self.non_finite}")
        if self.dtypes and self.dtype_of:
            raise MutkernError("a tensor has either dtypes or dtype_of, and not both")
        if not (self.dtype_of or self.updates):  # those are checked in each form of the problem
            for dtype in self.dtypes or (self.dtype,):
                self._check_dtype(dtype)

    def _check_dtype(self, dtype: torch.dtype) -> None:
        if not isinstance(dtype, torch.dtype) or dtype.is_complex:
            hint = ". For a choice, use dtypes=" * isinstance(dtype, tuple | list)
            raise MutkernError(f"dtype must be a real torch dtype; got {dtype!r}{hint}")
        if isinstance(self.values, UnitRows) and not (dtype.is_floating_point and self.axes):
            raise MutkernError("UnitRows needs a floating-point tensor with at least one axis")
        if dtype.is_floating_point and (self.quantised or isinstance(self.values, Integers | Offsets)):
            raise MutkernError(f"Integers, Offsets and quantised need an integer dtype, not {dtype}")
        for value in self.non_finite:
            held = torch.tensor(value, device="cpu").to(dtype).double().item()
            if repr(held) != repr(value):
                raise MutkernError(f"{dtype} cannot hold {value}")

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

    def structured(self, values: torch.Tensor) -> torch.Tensor:
        """Gives values this input's structure, if it has one."""
        if self.structure is None or not values.numel():
            return values
        try:
            made = self.structure(values.double() if values.is_floating_point() else values.clone())
        except Exception as error:
            raise MutkernError(f"the structure of an input fails: {error!r}") from None
        if not isinstance(made, torch.Tensor) or made.shape != values.shape:
            raise MutkernError("the structure of an input must return a tensor of the same shape")
        return rounded(made, values.dtype)
