"""Turns the arguments of a Triton kernel into those of its PTX, as Triton's own launcher does."""

import gc
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from mutkern.compile.kernel import Parameter
from mutkern.compile.tensor_map import TensorMap
from mutkern.private_api import triton_allocator, without_torch_modes
from mutkern.ptx import syntax

_SCALAR_KINDS = {"fp": "float", "bf": "bfloat", "i": "int", "u": "uint"}
_MOST_HOLDERS = 200
_ANY_POINTER, _TENSOR_MAP = Parameter("void", 1, pointer=True), Parameter("other", 128)
_BOOL, _INT32, _INT64 = Parameter("bool", 1), Parameter("int", 4), Parameter("int", 8)
_SWIZZLE_BYTES = (0, 32, 64, 128)

Typed = tuple[Parameter, Any]


def typed_arguments(
    signature: Sequence[Any], values: Sequence[Any], metadata: Any, blocks: int
) -> list[Typed]:
    """Each parameter of the PTX, with its argument."""
    layouts = iter(getattr(metadata, "tensordesc_meta", None) or ())
    typed = [
        (replace(parameter, position=position), value)
        for position, (name, given) in enumerate(zip(signature, values, strict=True), 1)
        for parameter, value in _flatten((name,), (given,), layouts)
    ]
    scratch = None  # for the descriptors that the kernel makes itself
    if size := metadata.global_scratch_size:
        scratch = triton_allocator()(blocks * size, metadata.global_scratch_align, 0)
    typed += [(_ANY_POINTER, scratch), (_ANY_POINTER, None)]  # the second is for a profiler
    return [(parameter, _as_tensor(value) if parameter.pointer else value) for parameter, value in typed]


def _as_tensor(pointer: Any) -> Any:
    """Triton takes any object with a `data_ptr` method. It must hold the tensor that it points into."""
    if isinstance(pointer, torch.Tensor) or not hasattr(pointer, "data_ptr"):
        return pointer
    address, holders = pointer.data_ptr(), [pointer]
    with without_torch_modes():
        for holder in itertools.islice(holders, _MOST_HOLDERS):
            if not isinstance(holder, torch.Tensor):
                holders += [held for held in gc.get_referents(holder) if not callable(held)]
            elif 0 <= (offset := address - (storage := holder.untyped_storage()).data_ptr()) <= len(storage):
                return torch.zeros(0, dtype=torch.uint8, device=holder.device).set_(storage)[offset:]
    raise syntax.PtxError(f"mutkern cannot find the tensor that a {type(pointer).__name__} points into")


def _flatten(types: Sequence[Any], values: Sequence[Any], layouts: Iterator[Any]) -> Iterator[Typed]:
    for name, value in zip(types, values, strict=True):
        if isinstance(name, tuple):
            yield from _flatten(name, value, layouts)
        elif name.startswith("*"):
            yield _ANY_POINTER, value
        elif name.startswith("tensordesc<"):
            yield from _descriptor(value, next(layouts, None))
        elif name in ("i1", "u1"):
            yield _BOOL, value
        elif name != "constexpr":
            kind = name.rstrip("0123456789")
            if kind not in _SCALAR_KINDS:
                raise syntax.PtxError(f"Triton arguments of type {name} are not supported")
            yield Parameter(_SCALAR_KINDS[kind], int(name[len(kind) :]) // 8), value


def _descriptor(given: Any, layout: Any) -> Iterator[Typed]:
    """Before sm_90 a descriptor has no `layout`, and the kernel makes ordinary loads and stores."""
    is_nan, is_tf32 = given.padding == "nan", getattr(given, "round_f32_to_tf32", None)  # newer than 3.6
    if layout is None:
        yield _ANY_POINTER, given.base
        yield from ((_INT64, size) for size in (*given.shape, *given.strides))
        yield from ((_BOOL, flag) for flag in (is_nan, is_tf32) if flag is not None)
    elif layout["fp4_padded"] or not isinstance(given.base, torch.Tensor):
        raise syntax.PtxError("a tensor descriptor must be of a torch tensor, and not of padded fp4")
    else:
        tensor_map = TensorMap(
            given.base,
            layout["block_size"],
            swizzle=_SWIZZLE_BYTES[layout["swizzle"]],
            shape=given.shape,
            strides=given.strides,
            nan_fill=is_nan,
            rounds_to_tf32=bool(is_tf32),
        )
        yield _TENSOR_MAP, tensor_map
    yield from ((_INT32, size) for size in given.shape)
    yield from ((_INT64, stride) for stride in given.strides)
