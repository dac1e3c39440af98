"""What a checker passed to the kernel, and what it got back."""

from __future__ import annotations

import functools
import hashlib
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from mutkern.corpus.problem import Problem, ragged_dims
from mutkern.corpus.recipe import Recipe
from mutkern.corpus.sizes import evaluate, names_in
from mutkern.corpus.values import formulas_of
from mutkern.device.arguments import copy_of, storage_bytes
from mutkern.device.base import Trace
from mutkern.files import write_atomically
from mutkern.witness.observe import Observation, take_answer

MOST_BYTES = 2**28  # of the inputs and outputs of one run of a checker

# The inputs of the latest run in this process, by key.
_at_hand: dict[str, list[torch.Tensor]] = {}


@dataclass(frozen=True)
class Call:
    """Stands for one set of input tensors. Another worker can open it once it has been saved."""

    key: str
    dims: tuple[tuple[str, int], ...]
    folder: Path = field(compare=False, repr=False)

    def tensors(self) -> list[torch.Tensor]:
        if self.key not in _at_hand:
            if sum(x.nbytes for tensors in _at_hand.values() for x in tensors) > MOST_BYTES:
                _at_hand.clear()
            saved = torch.load(self.folder / self.key, weights_only=True)
            _at_hand[self.key] = [memory.view(dtype).as_strided(*view) for memory, dtype, view in saved]
        return _at_hand[self.key]

    def save(self) -> None:
        if not (self.folder / self.key).exists():
            torch.save([(storage_bytes(x), x.dtype, _view(x)) for x in self.tensors()], data := io.BytesIO())
            write_atomically(self.folder / self.key, data.getvalue())


@dataclass(frozen=True)
class Exchange:
    number: int  # of the call, from 1
    call: Call
    answer: Observation
    mark: tuple[object, ...]  # equal for two that are the same in every way


class Recorder:
    """It runs inside the checker, so it keeps clear of the modes and patches that may be in force there."""

    def __init__(self, problem: Problem, folder: Path) -> None:
        self.problem, self._folder = problem, folder
        self.exchanges: list[Exchange] = []  # without those that repeat an earlier one exactly
        self.complete = True
        self.bytes = 0
        self._seen: set[object] = set()
        _at_hand.clear()

    def watch(self, number: int, inputs: list[torch.Tensor]) -> Callable[[Any, Trace], None] | None:
        with torch._C.DisableTorchFunction():
            size = sum(x.untyped_storage().nbytes() for x in inputs)
            if self.bytes + size > MOST_BYTES:
                self.complete = False
                return None
            copies = [copy_of(x, "cpu") for x in inputs]
            if (key := digest(copies)) not in _at_hand:
                _at_hand[key] = copies
                self.bytes += size
            call = Call(key, tuple(dims_of(self.problem, copies).items()), self._folder)
        return functools.partial(self._note, number, call, inputs)

    def _note(
        self, number: int, call: Call, inputs: Sequence[torch.Tensor], result: Any, trace: Trace
    ) -> None:
        with torch._C.DisableTorchFunction():
            pairs = zip(self.problem.inputs, inputs, call.tensors(), strict=True)
            changed = [name for name, x, old in pairs if (storage_bytes(x).cpu() != storage_bytes(old)).any()]
            answer = take_answer(self.problem, Recipe(call.dims), result, trace, changed)
            if (mark := (call.key, answer.symptom, digest(answer.outputs))) not in self._seen:
                self._seen.add(mark)
                self.bytes += sum(output.nbytes for output in answer.outputs)
                self.exchanges.append(Exchange(number, call, answer, (number, trace.launches, *mark)))


def digest(tensors: Sequence[torch.Tensor]) -> str:
    hasher = hashlib.sha256(repr([(x.dtype, _view(x)) for x in tensors]).encode())
    for x in tensors:
        hasher.update(storage_bytes(x).cpu().numpy().data)
    return hasher.hexdigest()


def dims_of(problem: Problem, tensors: Sequence[torch.Tensor]) -> dict[str, int]:
    """As the shapes show them. One that only a formula shows is the least size that fits."""
    specs = problem.inputs.values()
    axes = {
        a: n for spec, x in zip(specs, tensors, strict=True) for a, n in zip(spec.axes, x.shape, strict=True)
    }
    dims = {name: axes[name] for name in problem.dims if name in axes}
    bounds = [
        (str(f), x) for spec, x in zip(specs, tensors, strict=True) for f in formulas_of(spec.values)[-1:]
    ]
    for last_resort in (*[False] * len(problem.dims), True):
        if last_resort:  # a dimension that is in no shape is as large as the values that it bounds
            axes = {f: int(x.max()) for f, x in bounds if x.numel() and not dims.keys() >= set(names_in(f))}
        for formula, size in axes.items():
            if len(unknown := set(names_in(formula)) - dims.keys()) == 1:
                (name,) = unknown
                dims[name] = _solve(formula, name, size, dims)
    return ragged_dims(problem) | dims


def _solve(formula: str, name: str, size: int, dims: dict[str, int]) -> int:
    low, high = 1, 2**40
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if evaluate(formula, dims | {name: middle}) >= size else (middle + 1, high)
    return low


def _view(x: torch.Tensor) -> tuple[Any, ...]:
    return tuple(x.shape), x.stride(), x.storage_offset()
