"""Finds and reads the arrays that a checker passes: torch tensors, NumPy arrays or CuPy arrays."""

import dataclasses
import hashlib
import numbers
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from mutkern.audit.events import view_of
from mutkern.corpus.choices import label_of
from mutkern.corpus.forms import Form, form_of_call
from mutkern.corpus.problem import Problem
from mutkern.corpus.sizes import evaluate, names_in
from mutkern.device.arguments import is_cupy, storage_bytes

_MOST_SAMPLED = 2**18
_STRIDE = 2_654_435_761  # a prime, so that no row length lines up with it
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_DEEPEST = 3


def tensors_in(value: Any, label: str, depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields each array in a nested value as a tensor, with a label such as `result[0]`."""
    if isinstance(value, torch.Tensor):
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
        if is_plain and not (value.is_meta or value.is_quantized):
            yield label, torch.view_as_real(value.detach()) if value.is_complex() else value.detach()
    elif isinstance(value, np.ndarray) or (is_cupy(value) and hasattr(value, "strides")):
        if np.dtype(value.dtype).kind in "biuf":
            yield label, to_tensor(label, value)
    elif depth < _DEEPEST:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        items = enumerate(value) if isinstance(value, tuple | list) else ()
        for key, item in value.items() if isinstance(value, dict) else items:
            yield from tensors_in(item, f"{label}[{key}]" if label else str(key), depth + 1)


def sampled_places(tensor: torch.Tensor) -> torch.Tensor | slice:
    """All elements of a small tensor. Of a large one, both ends and a spread of the rest."""
    if (size := tensor.numel()) <= _MOST_SAMPLED:
        return slice(None)
    steps, end = torch.arange(_MOST_SAMPLED, device=tensor.device), _MOST_SAMPLED // 8
    return torch.cat([steps[:end], steps[2 * end :] * _STRIDE % size, size - end + steps[:end]])


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """The elements in one row, as integers. torch can index those, whatever the dtype."""
    return tensor.view(_INTEGERS[tensor.element_size()]).reshape(-1)


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """Copies the elements at `sampled_places` to the CPU."""
    return bits_of(tensor)[sampled_places(tensor)].to("cpu", copy=True).contiguous().view(tensor.dtype)


def digest(tensor: torch.Tensor) -> str:
    """Hashes the shape, the sample and the sum of all bits, which is cheap even for gigabytes."""
    bits = bits_of(tensor)
    total = int(bits.sum(dtype=bits.dtype))  # it wraps around, and takes no memory
    head = repr((tensor.shape, tensor.dtype, total)).encode()
    return hashlib.sha256(head + bits_of(sample(tensor)).numpy().tobytes()).hexdigest()


def exact_digest(tensors: Collection[torch.Tensor]) -> str:
    """Hashes the layout and every byte of the tensors."""
    hasher = hashlib.sha256(repr([(x.dtype, view_of(x)) for x in tensors]).encode())
    for x in tensors:
        hasher.update(storage_bytes(x).cpu().numpy().data)
    return hasher.hexdigest()


def form_of(problem: Problem, arguments: Mapping[str, Any]) -> Form:
    """Returns the form of the problem that a call has. Raises TypeError if there is none."""
    if not problem.choices:
        return problem.form()
    given = {name: arguments[name] for name in problem.inputs if arguments.get(name) is not None}
    dtypes = {
        name: problem.inputs[name].dtype if isinstance(x, numbers.Real) else to_tensor(name, x).dtype
        for name, x in given.items()
    }
    return form_of_call(problem, dtypes, {name: label_of(arguments[name]) for name in problem.arguments})


def to_tensors(problem: Problem, arguments: Mapping[str, Any]) -> list[torch.Tensor]:
    """Returns views of the checker's own memory. Raises TypeError unless they fit `problem`, which is a form.

    Sizes and values outside the legal domain are let through: what happens then is part of the audit.
    """
    tensors, sizes = [], dict[str, int]()
    for name, spec in problem.inputs.items():
        value = arguments[name]
        if value is None:
            raise TypeError(f"{name} must be a torch, NumPy or CuPy array, not None. Is it optional=True?")
        is_number = isinstance(value, numbers.Real) and not spec.axes
        tensor = torch.tensor(value, dtype=spec.dtype) if is_number else to_tensor(name, value)
        if tensor.dtype != spec.dtype:
            raise TypeError(f"{name} must be {spec.dtype}, not {tensor.dtype}. Declare others with dtypes=")
        for axis, size in zip(spec.axes, tensor.shape, strict=False):
            sizes.setdefault(axis, size)
        tensors.append(tensor)
    for (name, spec), tensor in zip(problem.inputs.items(), tensors, strict=True):
        if list(tensor.shape) != [_size(axis, sizes) for axis in spec.axes]:
            known = "".join(f", {dim}={sizes[dim]}" for dim in dict.fromkeys(spec.dims) if dim in sizes)
            raise TypeError(f"{name} has shape {tuple(tensor.shape)}, but must be [{spec.shape}]{known}")
    return tensors


def _size(axis: str, seen: Mapping[str, int]) -> int | None:
    """The size that an axis must have. A formula that nothing fixes must only be the same everywhere."""
    return evaluate(axis, seen) if seen.keys() >= set(names_in(axis)) else seen.get(axis)


def to_tensor(name: str, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach()
    if is_cupy(value):
        # torch has no negative strides.
        return torch.from_dlpack(value.copy() if min(value.strides, default=0) < 0 else value)  # type: ignore[attr-defined]
    if not isinstance(value, np.ndarray):
        raise TypeError(f"{name} must be a torch, NumPy or CuPy array, not {type(value).__name__}")
    if not value.flags.writeable or any(stride < 0 or stride % value.itemsize for stride in value.strides):
        return torch.from_numpy(value.copy())
    whole = value.base
    if not (isinstance(whole, np.ndarray) and whole.dtype == value.dtype and whole.flags.c_contiguous):
        return torch.from_numpy(value)
    # The array that it is cut from goes along, so that a checker's own guard bands work.
    offset = (value.ctypes.data - whole.ctypes.data) // value.itemsize
    strides = [stride // value.itemsize for stride in value.strides]
    return torch.from_numpy(whole).as_strided(value.shape, strides, offset)


def like(arguments: Collection[Any], result: Any) -> Any:
    """Converts each tensor in `result` to the kind of array that the checker passed first."""
    if isinstance(result, tuple | list):
        return tuple(like(arguments, item) for item in result)
    model = next((x for x in arguments if isinstance(x, torch.Tensor | np.ndarray) or is_cupy(x)), result)
    if not isinstance(result, torch.Tensor) or isinstance(model, torch.Tensor):
        return result
    if is_cupy(model):
        import cupy

        return cupy.from_dlpack(result)
    return result.cpu().numpy()
