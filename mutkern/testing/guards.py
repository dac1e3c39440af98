"""Detects a kernel's stray writes, unwritten outputs and changes to its inputs."""

import math
from collections.abc import Callable
from typing import Any

import torch

from mutkern.corpus.calling import as_tuple
from mutkern.corpus.problem import Problem
from mutkern.suite.template import GuardedMemory, require, same_bytes
from mutkern.testing.accuracy import split_call

_BESIDE_STATE = 100.0


def guarded(kernel: Callable[..., Any], problem: Problem | None = None) -> Callable[..., Any]:
    """Returns a function that calls the kernel on copies of its inputs, which lie between guard bands.

    That function raises AssertionError if the kernel changes an input, writes beside a tensor, or returns
    anything but plain tensors. What the kernel allocates through torch starts as NaN, or as a huge integer,
    so an unwritten output is wrong. Inputs of one layout always get the same addresses, so a result that the
    kernel has cached by address is wrong too.

    With `problem`, the kernel may update the inputs that are declared so. The copies that it has updated are
    then among the outputs, in their declared order, and the caller's own tensors stay as they were.
    """
    buffers: dict[object, tuple[torch.Tensor, GuardedMemory]] = {}

    def call(*given: Any) -> Any:
        form, inputs = split_call(problem, given) if problem else (None, list(given))
        arguments, watched = list[Any](), []
        for number, x in enumerate(inputs):
            if not isinstance(x, torch.Tensor) or not x.numel():
                arguments.append(x)
                continue
            # The whole storage is copied, with whatever lies between a strided tensor's elements.
            whole = x.new_empty(0).set_(x.untyped_storage())
            key = number, x.dtype, x.device, whole.numel()
            if key not in buffers:
                memory = GuardedMemory()
                # A stray update would leave an infinity as it is.
                is_updated = form is not None and list(form.inputs)[number] in form.updated
                buffers[key] = memory.place(whole, (1,), _BESIDE_STATE if is_updated else math.inf), memory
            buffer, memory = buffers[key]
            buffer.copy_(whole)
            arguments.append(buffer.as_strided(x.shape, x.stride(), memory.BAND + x.storage_offset()))
            watched.append((number, buffer, whole, memory))
        with GuardedMemory() as fresh:
            result = form.call(kernel, arguments) if form else kernel(*arguments)
        outputs = form.outputs_of(arguments, result) if form else as_tuple(result)
        require(all(type(y) is torch.Tensor for y in outputs), "it must return plain tensors")
        for number, buffer, whole, memory in watched:
            if form and list(form.inputs)[number] in form.updated:
                x, whole = inputs[number], whole.clone()
                whole.as_strided(x.shape, x.stride(), x.storage_offset()).copy_(arguments[number])
            if not all(same_bytes(*pair) for pair in ((buffer, whole), *memory.bands)):
                buffers.clear()  # the next call must not be blamed for these bands
                raise AssertionError(f"it writes to or around input {number}")
        require(all(same_bytes(*pair) for pair in fresh.bands), "it writes outside its tensors")
        # An output may be a view of an input, which the next call would overwrite.
        copies = tuple(y.clone() for y in outputs)
        is_single = len(copies) == 1 and not isinstance(result, tuple | list)
        return copies[0] if is_single else copies

    return call
