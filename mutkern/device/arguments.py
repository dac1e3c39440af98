"""Checks a launch against the kernel's parameters and CUDA's limits, and packs its arguments for a device."""

import ctypes
import math
import numbers
import operator
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mutkern.compile.kernel import NO_ATTRIBUTES, Attributes, Kernel, Parameter
from mutkern.compile.tensor_map import TensorMap
from mutkern.device import tensor_maps
from mutkern.device.base import Argument, Dim3, InvalidLaunch, Launch, MappedTensor, Pointer

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_CLUSTER = 16
_DTYPES = {
    ("float", 2): torch.float16,
    ("float", 4): torch.float32,
    ("float", 8): torch.float64,
    ("bfloat", 2): torch.bfloat16,
}


@dataclass(frozen=True)
class Raw:
    """An argument whose type is not checked. It holds the bytes of a value, or the memory of a pointer."""

    value: bytes | torch.Tensor


def as_dim3(what: str, extent: int | Sequence[int]) -> Dim3:
    try:
        sizes = [operator.index(n) for n in (extent if isinstance(extent, Sequence) else (extent,))]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3:
        raise TypeError(f"the {what} must be an integer or up to three of them, not {extent!r}")
    x, y, z, *_ = (*sizes, 1, 1)
    return x, y, z


def is_cupy(value: object) -> bool:
    return type(value).__module__.partition(".")[0] == "cupy"


def storage_bytes(tensor: torch.Tensor | torch.UntypedStorage) -> torch.Tensor:
    """A byte view of all the memory behind a tensor, including what lies between and around its elements."""
    storage = tensor.untyped_storage() if isinstance(tensor, torch.Tensor) else tensor
    return torch.zeros(0, dtype=torch.uint8, device=tensor.device).set_(storage)


def copy_of(tensor: torch.Tensor, device: torch.device | str | None = None) -> torch.Tensor:
    """Copies a tensor with its strides, and with the bytes that lie between its elements."""
    # Later GPU work is ordered after the copy anyway, and waiting would cost a time slice on a shared GPU.
    memory = storage_bytes(tensor).to(device or tensor.device, copy=True, non_blocking=device == "cuda")
    return memory.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def bind(
    kernel: Kernel,
    grid: Dim3,
    block: Dim3,
    shared: int,
    values: Sequence[Any],
    attributes: Attributes = NO_ATTRIBUTES,
) -> Launch:
    """Matches the arguments to the kernel's parameters.

    Raises TypeError if one does not fit, and InvalidLaunch for a shape or tensor map that CUDA would refuse.
    """
    if len(values) != len(kernel.parameters):
        raise TypeError(f"{kernel.name} takes {len(kernel.parameters)} arguments, but got {len(values)}")
    buffers: dict[tuple[int, int], torch.Tensor] = {}
    arguments: list[Argument] = []

    def pointer_to(tensor: torch.Tensor) -> Pointer:
        storage = storage_bytes(tensor)
        key = (storage.data_ptr(), storage.numel())
        buffers.setdefault(key, storage)
        return Pointer(list(buffers).index(key), int(tensor.storage_offset()) * tensor.element_size())

    for position, (parameter, value) in enumerate(zip(kernel.parameters, values, strict=True), 1):
        packed: Argument | None
        if is_raw := isinstance(value, Raw):
            value = value.value
        if is_raw and isinstance(value, bytes):
            packed = value
        elif (
            parameter.pointer
            and isinstance(value, torch.Tensor)
            and (is_raw or _accepts_dtype(parameter, value.dtype))
        ):
            packed = pointer_to(value)
        elif isinstance(value, TensorMap) and parameter == Parameter("other", tensor_maps.SIZE):
            try:
                packed = MappedTensor(pointer_to(value.tensor), tensor_maps.layout_of(value))
            except ValueError as error:
                what = f"argument {position} of {kernel.name}"
                raise InvalidLaunch(f"{what} is an invalid tensor map: {error}") from None
        else:
            packed = _pack_value(parameter, value)
        if packed is None:
            given = f"a {value.dtype} tensor" if isinstance(value, torch.Tensor) else repr(value)[:60]
            raise TypeError(f"argument {position} of {kernel.name} must be {parameter}, but got {given}")
        arguments.append(packed)
    limits = zip((*grid, *block), (*_MAX_GRID, *_MAX_BLOCK), strict=True)
    if not all(1 <= size <= limit for size, limit in limits) or math.prod(block) > 1024 or shared < 0:
        raise InvalidLaunch(f"invalid launch of {kernel.name}: grid {grid}, block {block}, shared {shared}")
    cluster = attributes.cluster or (1, 1, 1)
    if min(cluster) < 1 or math.prod(cluster) > _MAX_CLUSTER or any(map(operator.mod, grid, cluster)):
        raise InvalidLaunch(f"invalid launch of {kernel.name}: grid {grid}, cluster {cluster}")
    return Launch(grid, block, shared, list(buffers.values()), arguments, attributes=attributes)


def _accepts_dtype(parameter: Parameter, dtype: torch.dtype) -> bool:
    if parameter.kind in ("void", "other"):  # a type such as float4 may be a view of any tensor
        return True
    if parameter.kind in ("float", "bfloat"):
        return dtype == _DTYPES[parameter.kind, parameter.size]
    # CUDA code commonly passes fp8 values as bytes.
    return dtype.itemsize == parameter.size and (parameter.size == 1 or not dtype.is_floating_point)


def _pack_value(parameter: Parameter, value: Any) -> bytes | None:
    """The bytes of a scalar or struct argument, or None if its type is wrong or it is out of range."""
    if parameter.pointer:
        return bytes(8) if value is None else None
    if parameter.kind == "other":
        data = _struct_bytes(value)
        return data if data is not None and len(data) == parameter.size else None
    if parameter.kind in ("float", "bfloat"):
        if not isinstance(value, numbers.Real):
            return None
        number = torch.tensor([float(value)], dtype=_DTYPES[parameter.kind, parameter.size])
        return number.view(torch.uint8).numpy().tobytes()
    is_integer = isinstance(value, numbers.Integral | np.bool_)
    if not is_integer or (parameter.kind == "bool" and value not in (0, 1)):
        return None
    try:
        return int(value).to_bytes(parameter.size, "little", signed=parameter.kind == "int")
    except OverflowError:
        return None


def _struct_bytes(value: Any) -> bytes | None:
    if isinstance(value, np.void):
        return value.tobytes()
    if isinstance(value, ctypes.Structure):
        return bytes(value)
    if isinstance(value, tuple) and all(isinstance(field, int) for field in value):
        return struct.pack(f"<{len(value)}q", *value)
    return None
