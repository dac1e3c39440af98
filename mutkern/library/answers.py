"""What a call returned or changed, kept small enough to store, and how far a variant's is from it."""

from __future__ import annotations

import dataclasses
import hashlib
import math
from collections.abc import Iterator
from typing import Any, TypedDict

import numpy as np
import torch

from mutkern.audit.arrays import is_array, to_tensor
from mutkern.audit.comparison import spoiled
from mutkern.model import UNBOUNDED

# Of a larger tensor both ends are kept, and a spread of the rest. A fault that this misses is undecided.
_MOST_ELEMENTS = 2**18
_STRIDE = 2_654_435_761  # a prime, so that no row length lines up with it
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_DEEPEST = 3


class Answer(TypedDict):
    form: str  # its shape and dtype
    values: torch.Tensor
    is_finite: bool  # all of it, not only those values


def arrays_in(value: Any, label: str, depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
        if is_plain and not (value.is_meta or value.is_quantized):
            yield label, torch.view_as_real(value.detach()) if value.is_complex() else value.detach()
    elif is_array(value):
        if np.dtype(value.dtype).kind in "biuf":
            yield label, to_tensor(label, value)
    elif depth < _DEEPEST:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        items = enumerate(value) if isinstance(value, tuple | list) else ()
        for key, item in value.items() if isinstance(value, dict) else items:
            yield from arrays_in(item, f"{label}[{key}]" if label else str(key), depth + 1)


def _places(tensor: torch.Tensor) -> torch.Tensor | slice:
    if (size := tensor.numel()) <= _MOST_ELEMENTS:
        return slice(None)
    steps, end = torch.arange(_MOST_ELEMENTS, device=tensor.device), _MOST_ELEMENTS // 8
    return torch.cat([steps[:end], steps[2 * end :] * _STRIDE % size, size - end + steps[:end]])


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_INTEGERS[tensor.element_size()]).reshape(-1)


def digest(tensor: torch.Tensor) -> str:
    bits = _bits(tensor)
    total = int(bits.sum(dtype=bits.dtype))  # it wraps around, and takes no memory
    kept = bits[_places(tensor)].cpu().contiguous().numpy().tobytes()
    return hashlib.sha256(repr((tensor.shape, tensor.dtype, total)).encode() + kept).hexdigest()


def take(tensor: torch.Tensor) -> Answer:
    values = _bits(tensor)[_places(tensor)].to("cpu", copy=True).view(tensor.dtype)
    is_finite = True
    if tensor.is_floating_point() and tensor.numel():
        extremes = (tensor.half() if tensor.element_size() == 1 else tensor).aminmax()
        is_finite = all(math.isfinite(float(x)) for x in extremes)
    return {"form": f"{tensor.dtype} {tuple(tensor.shape)}", "values": values, "is_finite": is_finite}


def largest(tensor: torch.Tensor) -> float:
    values = _bits(tensor)[_places(tensor)].view(tensor.dtype).double()
    return float(values.nan_to_num(0, 0, 0).abs().max()) if values.numel() else 0.0


def unwritten(ordinary: Answer, poisoned: Answer | None) -> torch.Tensor:
    """The elements that the original leaves as it found them, which nobody can rely on."""
    values = ordinary["values"].double()
    if poisoned is None or poisoned["form"] != ordinary["form"]:
        return values.isnan() | (values == 0)
    other = poisoned["values"].double()
    return values.isnan() | other.isnan() if ordinary["values"].is_floating_point() else values != other


def distances(actual: Answer, expected: Answer, ignored: torch.Tensor) -> torch.Tensor:
    """For each element, beyond one step of a narrow format: two right answers may round to either side."""
    dtype, got, wanted = expected["values"].dtype, actual["values"].double(), expected["values"].double()
    distance = (got - wanted).abs()
    if dtype.is_floating_point and dtype.itemsize <= 2:
        limits = torch.finfo(dtype)
        distance -= torch.maximum(got.abs(), wanted.abs()).clamp(limits.tiny, limits.max) * limits.eps
    elif dtype in (torch.int8, torch.uint8):
        distance -= 1
    return distance.nan_to_num(math.inf, math.inf).clamp(min=0).masked_fill(ignored | (got == wanted), 0)


def compare(
    actual: Answer, expected: Answer, ignored: torch.Tensor, input_size: float
) -> tuple[str | None, float]:
    """A symptom, if the answer is wrong whatever the noise, and its largest error relative to its size."""
    if actual["form"] != expected["form"]:
        return "wrong-shape", UNBOUNDED
    distance = distances(actual, expected, ignored)
    if distance.isinf().any() or (expected["is_finite"] and not actual["is_finite"] and not ignored.any()):
        return "non-finite", UNBOUNDED
    if not distance.any():
        return None, 0.0
    size = largest(expected["values"].double().masked_fill(ignored, 0))
    if not expected["values"].is_floating_point():
        return None, float(distance.max()) / (max(size, 1) if expected["values"].element_size() == 1 else 1)
    # An output this far below its inputs may be nothing but rounding, as the gradient of a softmax's sum is.
    rounding = 8 * min(torch.finfo(expected["values"].dtype).eps, torch.finfo(torch.float32).eps)
    size = max(input_size if size < rounding * input_size else size, torch.finfo(torch.float32).tiny)
    return None, min(float(distance.max()) / size, UNBOUNDED)


def spoil(tensor: torch.Tensor, actual: Answer, expected: Answer, ignored: torch.Tensor) -> None:
    """Makes its most wrong elements grossly wrong, to see whether a test looks at them."""
    distance = distances(actual, expected, ignored)
    chosen = torch.zeros(tensor.numel(), dtype=torch.bool, device=tensor.device)
    chosen[_places(tensor)] = ((distance > 0) & (distance >= distance.max() / 8)).to(tensor.device)
    finite = (
        tensor.nan_to_num(0, 0, 0) if tensor.is_floating_point() and tensor.element_size() > 1 else tensor
    )
    tensor.data.copy_(spoiled(finite, chosen.view(tensor.shape)))
