"""The reference of a problem that has none: its first implementation."""

from __future__ import annotations

from dataclasses import replace

import torch

from mutkern.corpus.domain import Tensor
from mutkern.corpus.loader import LoadedProblem
from mutkern.device.base import Device, RunOptions
from mutkern.device.runner import Runner, as_tuple

# The original's own error is unknown, so its answers are taken to be this many float32 roundings off.
_ROUNDINGS = 8


def least_noise(epsilon: float) -> float:
    """Relative to an output's size, between correct kernels whose coarsest arithmetic has this epsilon."""
    return epsilon / 2 if epsilon > torch.finfo(torch.float32).eps else _ROUNDINGS * epsilon


def output_noise(spec: Tensor) -> float:
    if spec.dtype.is_floating_point:
        return least_noise(torch.finfo(spec.dtype).eps)
    return 0.5 / torch.iinfo(spec.dtype).max if spec.quantised else 0.0


class OriginalAsReference:
    def __init__(self, loaded: LoadedProblem, device: Device) -> None:
        self._problem, self._runner = loaded.problem, Runner(loaded.originals[0], device)

    def __call__(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...] | torch.Tensor:
        specs = self._problem.inputs.values()
        result, _ = self._runner(
            [x.to(spec.dtype) for x, spec in zip(inputs, specs, strict=True)], RunOptions()
        )
        pairs = zip(as_tuple(result), self._problem.outputs.values(), strict=True)
        outputs = tuple(y.double() if y.is_floating_point() or spec.quantised else y for y, spec in pairs)
        return outputs if len(outputs) > 1 else outputs[0]


def with_reference(loaded: LoadedProblem, device: Device) -> LoadedProblem:
    if loaded.problem.reference is not None:
        return loaded
    return replace(loaded, problem=replace(loaded.problem, reference=OriginalAsReference(loaded, device)))
