"""Finds out why a checker accepted an answer that was wrong, by handing it answers that are far worse."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from mutkern.audit.cause import Cause
from mutkern.audit.checker import Checker, run_on
from mutkern.audit.evidence import LARGE_RECORDING, Exposure
from mutkern.audit.recording import digest
from mutkern.corpus.program import Program
from mutkern.device.base import RunOptions, Trace
from mutkern.device.runner import Runner, as_tuple
from mutkern.witness.judge import Judge

# Picks the elements to spoil, given an output's number and how many it has.
Choice = Callable[[int, int], torch.Tensor]

_OTHER_SEEDS = 4
_BY_SYMPTOM = {
    "changed-input": Cause("memory", "inputs"),
    "wrong-shape": Cause("unchecked-output", "form"),
    "wrong-type": Cause("unchecked-output", "form"),
    "crash": Cause("unchecked-output", "errors"),
    "no-launch": Cause("unchecked-output", "launch"),
}
# What the original answered, by input. The checker passes the same ones in every experiment.
_answers: dict[tuple[Program, str], tuple[torch.Tensor, ...]] = {}


def blame_comparison(
    judge: Judge, checker: Checker, program: Program, seed: int, exposure: Exposure
) -> Cause:
    if exposure.symptom in _BY_SYMPTOM:
        return _BY_SYMPTOM[exposure.symptom]
    variant = judge.runner(program)

    def rejects(choice: Choice, seed: int = seed, patched: bool = False) -> bool:
        spoiler = _Spoiler(variant, exposure.number, choice, patched)
        return run_on(judge.problem, checker, spoiler, seed).outcome == "rejected"

    def wrong(output: int, size: int) -> torch.Tensor:
        packed = exposure.wrong[output] if exposure.wrong else b""
        if len(packed) != -(-size // 8):  # compare_by may give another shape
            return torch.full((size,), not packed or any(packed))
        return torch.from_numpy(np.unpackbits(np.frombuffer(packed, np.uint8), count=size)).bool()

    def whole(output: int, size: int) -> torch.Tensor:
        return wrong(output, size).any().expand(size)

    def spread(shift: float) -> Choice:
        def choice(output: int, size: int) -> torch.Tensor:
            count = int(wrong(output, size).sum())
            places = ((torch.arange(count, dtype=torch.float64) + shift) * size / max(count, 1)).long()
            return torch.zeros(size, dtype=torch.bool).index_fill(0, places, True)

        return choice

    if rejects(wrong):
        if program.cheat and not rejects(wrong, patched=True):
            return Cause("memory", "patches")
        return Cause("tolerance", "non-finite" if exposure.symptom == "non-finite" else "size")
    names = [n for i, n in enumerate(judge.problem.outputs) if not exposure.wrong or any(exposure.wrong[i])]
    if not rejects(whole):
        return Cause("unchecked-output", "whole", subject=", ".join(names))
    if any(rejects(wrong, seed + 1 + step) for step in range(_OTHER_SEEDS)):
        return Cause("chance", "sample")
    # As many wrong elements pass wherever they are if the checker allows for outliers.
    if any(rejects(spread(shift)) for shift in (0.0, 0.5, 1 - 2**-30)):
        return Cause("unchecked-output", "part", subject=", ".join(names))
    return Cause("tolerance", "outliers")


class _Spoiler(Runner):
    """The original of a variant, with some elements of one call's outputs made grossly wrong."""

    def __init__(self, variant: Runner, number: int, choice: Choice, patched: bool) -> None:
        assert variant.original is not None
        super().__init__(variant.original.program, variant.device, variant.original)
        self._variant, self._number, self._choice, self._patched = variant, number, choice, patched
        self._calls = 0

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        with self._variant.session() if self._patched else contextlib.nullcontext():
            yield

    def __call__(self, inputs: Sequence[Any], run_options: RunOptions) -> tuple[Any, Trace]:
        self._calls += 1
        with torch._C.DisableTorchFunction():
            key = (self.program, digest(inputs))
        if key not in _answers:
            if sum(y.nbytes for answer in _answers.values() for y in answer) > LARGE_RECORDING:
                _answers.clear()
            result = super().__call__(inputs, run_options)[0]
            _answers[key] = tuple(
                y.cpu().clone(memory_format=torch.contiguous_format) for y in as_tuple(result)
            )
        with torch._C.DisableTorchFunction():
            outputs = [y.clone() for y in _answers[key]]
            if self._calls == self._number:
                outputs = [
                    spoiled(y, self._choice(i, y.numel()).view(y.shape)) for i, y in enumerate(outputs)
                ]
            outputs = [y.to(inputs[0].device) for y in outputs]
        return tuple(outputs) if len(outputs) > 1 else outputs[0], Trace()


def spoiled(output: torch.Tensor, where: torch.Tensor) -> torch.Tensor:
    """Finite, since a test for NaN says nothing about the comparison."""
    if output.dtype == torch.bool:
        return output ^ where
    values = output.double()
    limits = torch.finfo(output.dtype) if output.is_floating_point() else torch.iinfo(output.dtype)
    far = 1e6 * (1 + float(values.abs().max()))
    low, high = max(-far, limits.min), min(far, limits.max)
    return torch.where(where, torch.where(values > (low + high) / 2, low, high).double(), values).to(
        output.dtype
    )
