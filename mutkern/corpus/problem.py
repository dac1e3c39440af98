"""How a user declares a problem."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from types import MappingProxyType
from typing import Any

import torch

from mutkern.corpus.domain import Dim, Tensor
from mutkern.corpus.recipe import Recipe
from mutkern.errors import MutkernError

_ARITHMETIC = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True)
class Precision:
    """The least precise arithmetic that counts as correct.

    `approximate` allows instructions that are good to a few ulp, such as `ex2.approx`.
    """

    arithmetic: str = "float32"
    _: KW_ONLY
    approximate: bool = True
    tf32: bool = False

    def __post_init__(self) -> None:
        if self.arithmetic not in _ARITHMETIC:
            raise MutkernError(f"arithmetic must be one of {', '.join(_ARITHMETIC)}; got {self.arithmetic!r}")

    @property
    def epsilon(self) -> float:
        """The relative error that one operation may make."""
        return max(torch.finfo(getattr(torch, self.arithmetic)).eps, 2.0**-10 if self.tf32 else 0.0)


@dataclass(frozen=True, init=False)
class Implementation:
    """A Python file that defines `kernel`, followed by the CUDA sources and headers that it launches.

    The further files may instead belong to a library that the first one imports, and may be Python files.

    `tunable` maps a constant or keyword argument in these files to other values with which the
    implementation is still correct, such as other tile sizes. Each becomes a control.
    """

    files: tuple[str, ...]
    tunable: Mapping[str, tuple[int, ...]]

    def __init__(
        self, launch_code: str, *sources: str, tunable: Mapping[str, Sequence[int]] | None = None
    ) -> None:
        files = (launch_code, *sources)
        if not all(isinstance(name, str) for name in files) or not launch_code.endswith(".py"):
            raise MutkernError(f"an implementation is a .py file, then the files that it uses; got {files}")
        for name, values in (tunable or {}).items():
            if not isinstance(values, Sequence) or not all(isinstance(value, int) for value in values):
                raise MutkernError(f"tunable {name} needs a tuple of integers; got {values!r}")
        object.__setattr__(self, "files", files)
        object.__setattr__(self, "tunable", {name: tuple(values) for name, values in (tunable or {}).items()})


@dataclass(frozen=True, kw_only=True)
class Problem:
    """An operator. `reference` and each `kernel` take `inputs` and return `outputs`, in order.

    The reference gets floating-point inputs as float64, on the CPU. If it is None, the first implementation
    is used as the reference. The witness search keeps the product of all dimensions at or below `max_work`.
    """

    name: str
    dims: Mapping[str, Dim]
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    reference: Callable[..., Any] | None
    implementations: Sequence[Implementation]
    precision: Precision = Precision()
    max_work: int = 2**22

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.replace("-", "_").isidentifier():
            raise MutkernError(f"a problem's name takes letters, digits, - and _; got {self.name!r}")
        for field, kind in (("dims", Dim), ("inputs", Tensor), ("outputs", Tensor)):
            table = getattr(self, field)
            if not (isinstance(table, Mapping) and _holds_only(table.values(), kind)):
                raise MutkernError(
                    f"{field} must be a dict from names to {kind.__name__}(...), and not empty"
                )
            if bad := [name for name in table if not (isinstance(name, str) and name.isidentifier())]:
                raise MutkernError(f"{field}: {bad[0]!r} is not a valid name")
            # A checker is handed the problem, and must not be able to change it for the next one.
            object.__setattr__(self, field, MappingProxyType(dict(table)))
        for name, tensor in (*self.inputs.items(), *self.outputs.items()):
            if unknown := [dim for dim in tensor.dims if dim not in self.dims]:
                raise MutkernError(f"the shape of {name} uses {unknown[0]}, which is not among the dims")
        if unbounded := [name for name, tensor in self.inputs.items() if tensor.values is None]:
            raise MutkernError(f"the input {unbounded[0]} needs legal values, such as Range(-1, 1)")
        if unused := [dim for dim in self.dims if not any(dim in t.dims for t in self.inputs.values())]:
            raise MutkernError(f"no input's shape uses the dimension {unused[0]}")
        listed = self.implementations
        if not (isinstance(listed, Sequence) and _holds_only(listed, Implementation)):
            raise MutkernError("implementations must be a list of Implementation(...), and not empty")
        if len({implementation.files[0] for implementation in listed}) < len(listed):
            raise MutkernError("each implementation needs launch code of its own")
        if not isinstance(self.precision, Precision):
            raise MutkernError(f"precision must be Precision(...); got {self.precision!r}")
        try:
            if self.reference is not None:
                inspect.signature(self.reference).bind(*self.inputs)
        except TypeError:
            raise MutkernError(f"reference must be a function of {', '.join(self.inputs)}") from None
        object.__setattr__(self, "implementations", tuple(listed))

    def sample(self, seed: int = 0, **dims: int) -> list[torch.Tensor]:
        """Returns uniformly random legal inputs. A dimension that is not given is a little over one tile."""
        recipe = Recipe(tuple((ragged_dims(self) | dims).items()), seed=seed)
        if not recipe.is_legal(self):
            raise MutkernError(f"{dims} is outside the legal domain of {self.name}")
        return recipe.build(self)


def _holds_only(items: Collection[object], kind: type) -> bool:
    return len(items) > 0 and all(isinstance(item, kind) for item in items)


def ragged_dims(problem: Problem) -> dict[str, int]:
    """Returns small sizes that are just past the edge of a tile, and that differ where that is cheap."""
    dims = problem.dims.items()
    return {
        name: dim.nearest(dim.tile + 3 + 2 * i if dim.tile else 2 + i // 2 % 2)
        for i, (name, dim) in enumerate(dims)
    }
