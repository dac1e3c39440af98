"""Describes an imported problem as plain data, and builds a `Problem` from that."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from mutkern.corpus.domain import Dim, Tensor
from mutkern.corpus.problem import Implementation, Precision, Problem
from mutkern.corpus.values import Custom, Integers, Range, Values
from mutkern.device.interop.fake_cuda import CudaOnCpu
from mutkern.errors import MutkernError
from mutkern.imported.solution_text import uses_tf32

_TILE = 32
_BELOW_FLOAT64 = (torch.float32, torch.float16, torch.bfloat16)


class TensorSpec(NamedTuple):
    """An input or output of an imported problem. JSON stores it as a list."""

    shape: str
    dtype: str
    kind: str = ""  # of an input's legal values: "range", "integers", "stored" or "made"
    values: Any = ()  # the lowest and highest value, a stored tensor's file and key, or how it is made

    def to_tensor(self, reference: Any) -> Tensor:
        if not self.kind:
            return Tensor(self.shape, dtype=getattr(torch, self.dtype))
        legal: Values = Custom(lambda _: stored_tensor(*self.values).clone())
        if self.kind == "made":
            legal = Custom(reference.made_input(*self.values))
        elif self.kind != "stored":
            legal = Range(*self.values) if self.kind == "range" else Integers(*map(int, self.values))
        return Tensor(self.shape, legal, dtype=getattr(torch, self.dtype), contiguous=True)


@dataclass
class Declaration:
    """An imported problem and its solutions, in a form that can be stored as JSON."""

    name: str
    format: str  # the module of this package that runs it
    origin: dict[str, Any]  # the problem as its own benchmark has it
    dims: dict[str, tuple[int, int]] = field(default_factory=dict)
    inputs: dict[str, TensorSpec] = field(default_factory=dict)
    outputs: dict[str, TensorSpec] = field(default_factory=dict)
    # By name: the details for `load_solution`, and the text of each file by its path in the corpus.
    solutions: dict[str, tuple[dict[str, Any], dict[str, str]]] = field(default_factory=dict)
    tf32: bool = False
    max_elements: int = 0
    assumptions: list[str] = field(default_factory=list)
    benchmark: str = ""  # see `LoadedProblem`

    def describe_values(self) -> Iterator[str]:
        """Yields a phrase for the legal values of each input, such as "x from -3 to 3"."""
        for name, spec in self.inputs.items():
            phrase = {"stored": "as stored", "made": "as get_inputs makes it"}.get(spec.kind)
            yield f"{name} " + (phrase or "from {:.3g} to {:.3g}".format(*spec.values))

    def allow_tf32_if_used(self, texts: list[str], is_convolution: bool = False) -> None:
        """Allows TF32 if there is a `tl.dot` or a convolution, since both use it by default."""
        if is_convolution or any(map(uses_tf32, texts)):
            self.tf32 = True
            self.assumptions.append("TF32 products are allowed, since a solution or its reference uses them")


def identifier(name: str) -> str:
    return re.sub(r"^(?=\d)", "p", re.sub(r"\W", "_", name, flags=re.ASCII))


def make_problem(declared: Declaration, reference: Callable[..., Any], files: list[list[str]]) -> Problem:
    dims = {n: Dim(a, b, tile=_TILE if a < b >= 2 * _TILE else None) for n, (a, b) in declared.dims.items()}
    return Problem(
        name=declared.name,
        dims=dims,
        inputs={name: TensorSpec(*spec).to_tensor(reference) for name, spec in declared.inputs.items()},
        outputs={name: TensorSpec(*spec).to_tensor(reference) for name, spec in declared.outputs.items()},
        reference=reference,
        implementations=[Implementation(*paths) for paths in files],
        precision=Precision(tf32=declared.tf32),
        max_work=max(4 * declared.max_elements, 8 * math.prod(dim.low for dim in dims.values())),
    )


@functools.lru_cache(maxsize=32)
def stored_tensor(path: str, key: str) -> torch.Tensor:
    try:
        from safetensors.torch import load_file
    except ImportError:
        raise MutkernError(f"{path}: reading it needs the package safetensors") from None
    try:
        tensor: torch.Tensor = load_file(path)[key]
    except Exception as error:
        raise MutkernError(f"{path}: cannot read its tensor {key}: {error}") from None
    return tensor


class _Float64(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16):
            func = torch.Tensor.double
        if func is torch.Tensor.view:  # a dtype there reinterprets the bits
            return func(*args, **(kwargs or {}))
        return func(*map(_widened, args), **{name: _widened(value) for name, value in (kwargs or {}).items()})


def _widened(value: Any) -> Any:
    return torch.float64 if isinstance(value, torch.dtype) and value in _BELOW_FLOAT64 else value


@contextlib.contextmanager
def in_float64(is_on_cpu: bool = True) -> Iterator[None]:
    """A context in which a reference runs in float64, whatever dtypes it names, and by default on the CPU."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad(), CudaOnCpu() if is_on_cpu else contextlib.nullcontext(), _Float64():
            yield
    finally:
        torch.set_default_dtype(default)
