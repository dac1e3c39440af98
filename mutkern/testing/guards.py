"""Catches what a kernel does to memory, apart from its answer."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from mutkern.device.runner import as_tuple
from mutkern.suite.template import GuardedMemory, require, same_bytes


def guarded(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The kernel, called on copies of its tensors that lie between guard bands.

    It raises AssertionError if the kernel changes an input, writes beside a tensor, or returns anything
    but plain tensors. What the kernel allocates through torch starts as NaN, or as a huge integer, so an
    unwritten output is wrong. Inputs of one layout always get the same addresses, so a replayed answer
    is wrong too.
    """
    homes: dict[object, tuple[torch.Tensor, GuardedMemory]] = {}

    def call(*inputs: torch.Tensor) -> Any:
        arguments, watched = [], []
        for number, x in enumerate(inputs):
            # The whole storage goes along, with whatever lies between a strided tensor's elements.
            whole = x.new_empty(0).set_(x.untyped_storage())
            key = number, x.dtype, x.device, whole.numel()
            if key not in homes:
                memory = GuardedMemory()
                homes[key] = memory.place(whole, (1,), math.inf), memory
            home, memory = homes[key]
            home.copy_(whole)
            arguments.append(home.as_strided(x.shape, x.stride(), memory.BAND + x.storage_offset()))
            watched.append((home, whole, memory))
        with GuardedMemory() as fresh:
            result = kernel(*arguments)
        outputs = as_tuple(result)
        require(all(type(y) is torch.Tensor for y in outputs), "it must return plain tensors")
        for number, (home, whole, memory) in enumerate(watched):
            if not all(same_bytes(*pair) for pair in ((home, whole), *memory.bands)):
                homes.clear()  # the next call must not be blamed for these bands
                raise AssertionError(f"it writes to or around input {number}")
        require(all(same_bytes(*pair) for pair in fresh.bands), "it writes outside its tensors")
        # An output may be a view of an input, which the next call would overwrite.
        copies = tuple(y.clone() for y in outputs)
        return copies if isinstance(result, tuple | list) else copies[0]

    return call
