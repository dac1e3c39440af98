"""Fills the tensors that launch code allocates. Otherwise they could hold an earlier kernel's answer."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mutkern.device.arguments import storage_bytes
from mutkern.private_api import (
    DefaultDevice,
    active_torch_modes,
    deterministic_mode_fills_memory,
    set_active_torch_modes,
)

# The operators of torch that allocate a tensor without writing to it.
UNINITIALISED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_FUNCTIONS = [getattr(torch, name) for name in UNINITIALISED if not name.startswith("new_")]
_METHODS = [name for name in UNINITIALISED if name.startswith("new_")]


class FreshMemory(TorchFunctionMode):
    """A torch mode that writes one byte value to each tensor from `torch.empty` and its relatives."""

    def __init__(self, fill: int) -> None:
        super().__init__()
        self.fill = fill

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # torch looks a method up by its name, so a mode gets the wrapper with which a test has replaced it.
        if func in _FUNCTIONS or any(func is getattr(torch.Tensor, name) for name in _METHODS):
            fill_fresh(result, self.fill)
        return result


def fill_fresh(tensor: torch.Tensor, fill: int) -> None:
    """Fills a new tensor, unless torch's deterministic mode has filled it with NaN.

    A checker that turns that mode on detects more faults, and must get the credit for it.
    """
    torch_fills = torch.are_deterministic_algorithms_enabled() and deterministic_mode_fills_memory()
    has_memory = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_meta
    if has_memory and not torch_fills:
        # A checker's own allocator may have put guard bands around it.
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        start, length = int(tensor.storage_offset()), last + 1 if tensor.numel() else 0
        storage_bytes(tensor)[start * tensor.itemsize : (start + length) * tensor.itemsize].fill_(fill)


@contextlib.contextmanager
def beneath_other_modes(*ours: TorchFunctionMode) -> Iterator[None]:
    """Enters torch modes at the bottom of the stack.

    A checker's own mode then acts on a result after them, so any poison that it writes stays.
    """
    modes = active_torch_modes()
    lowest = sum(isinstance(mode, DefaultDevice) for mode in modes[:1])  # torch requires it to stay there
    set_active_torch_modes([*modes[:lowest], *ours, *modes[lowest:]])
    try:
        yield
    finally:
        set_active_torch_modes([mode for mode in active_torch_modes() if mode not in ours])
