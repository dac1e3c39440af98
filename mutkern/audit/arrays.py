"""Lets a checker call the kernel with torch tensors, NumPy arrays or CuPy arrays, and answers in kind."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from mutkern.corpus.problem import Problem
from mutkern.corpus.sizes import evaluate, names_in
from mutkern.device.arguments import is_cupy


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or (is_cupy(value) and hasattr(value, "strides"))


def to_tensors(problem: Problem, arguments: Mapping[str, Any]) -> list[torch.Tensor]:
    """Views of the checker's own memory. Raises TypeError unless they fit the problem's signature.

    Sizes and values outside the legal domain are let through: what happens then is part of the audit.
    """
    tensors, sizes = [], dict[str, int]()
    for name, spec in problem.inputs.items():
        value = arguments[name]
        is_number = isinstance(value, numbers.Real) and not spec.axes
        tensor = torch.tensor(value, dtype=spec.dtype) if is_number else to_tensor(name, value)
        if tensor.dtype != spec.dtype:
            raise TypeError(f"{name} must be {spec.dtype}, not {tensor.dtype}")
        for axis, size in zip(spec.axes, tensor.shape, strict=False):
            sizes.setdefault(axis, size)
        tensors.append(tensor)
    for (name, spec), tensor in zip(problem.inputs.items(), tensors, strict=True):
        if list(tensor.shape) != [_size(axis, sizes) for axis in spec.axes]:
            known = "".join(f", {dim}={sizes[dim]}" for dim in dict.fromkeys(spec.dims) if dim in sizes)
            raise TypeError(f"{name} has shape {tuple(tensor.shape)}, but must be [{spec.shape}]{known}")
    return tensors


def _size(axis: str, seen: Mapping[str, int]) -> int | None:
    """A formula with a dimension that no axis shows by itself only has to be the same everywhere."""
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
    return torch.from_numpy(whole).as_strided(
        value.shape, [s // value.itemsize for s in value.strides], offset
    )


def like(arguments: Collection[Any], result: Any) -> Any:
    """`result`, with each tensor as the kind of array that the first array among the arguments is."""
    if isinstance(result, tuple | list):
        return tuple(like(arguments, item) for item in result)
    model = next((value for value in arguments if not isinstance(value, numbers.Real)), result)
    if not isinstance(result, torch.Tensor) or isinstance(model, torch.Tensor):
        return result
    if is_cupy(model):
        import cupy

        return cupy.from_dlpack(result)
    return result.cpu().numpy()
