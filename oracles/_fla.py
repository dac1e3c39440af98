"""The operator tests of flash-linear-attention, and their measure of error."""

import functools
from dataclasses import replace

import torch
from _inputs import NORMAL, Shape
from _shapes import nearest_legal, odd_sizes, round_sizes
from _trial import Agrees, Kernel, NanFilled, Trial, clones

from mutkern import Problem, Range, Tensor

SEED, LIMIT = 42, 0.005


def errors(candidate: torch.Tensor, reference: torch.Tensor) -> tuple[float, float]:
    """Returns the largest absolute error and the relative RMS error, computed in the tensors' dtypes."""
    if not reference.is_floating_point():
        candidate, reference = candidate.float(), reference.float()
    difference = reference - candidate
    error, size = (float(x.flatten().square().mean().sqrt()) for x in (difference, reference))
    return float(difference.abs().max()), error / (size + 1e-8)


def within_limit(candidate: torch.Tensor, reference: torch.Tensor) -> bool:
    largest, ratio = errors(candidate, reference)
    return largest <= 1e-6 or ratio < LIMIT


def gated(name: str, spec: Tensor, shape: Shape, *, depth: float, zeros: float) -> torch.Tensor | None:
    """Samples the inputs of gated attention.

    A gate or beta that may have both signs is a logit, and stays normal.
    """
    legal = spec.values
    if name in ("q", "k", "v"):
        return torch.rand(shape)
    if name == "g" and isinstance(legal, Range) and legal.high <= 0:
        logs = depth * torch.nn.functional.logsigmoid(torch.randn(shape)) * (torch.rand(shape) > zeros)
        return logs.clamp(min=legal.low)
    if name == "beta" and isinstance(legal, Range) and legal.low >= 0:
        return torch.randn(shape).sigmoid()
    return None


def run_cases(kernel: Kernel, problem: Problem, agrees: Agrees) -> None:
    short = nearest_legal(problem, {name: (dim.tile or 2) - 1 for name, dim in problem.dims.items()})
    for sizes, depth, zeros in ((short, 1, 0), (odd_sizes(problem), 1, 0.5), (round_sizes(problem), 10, 0)):
        values = NORMAL
        if {"q", "k", "v", "g"} <= problem.inputs.keys():
            values = replace(NORMAL, special=functools.partial(gated, depth=depth, zeros=zeros))
        torch.manual_seed(SEED)
        trial = Trial.drawn(problem, functools.partial(values.draw, problem, sizes))
        with NanFilled():
            result = kernel(*clones(trial.inputs))
        trial.judge(result, agrees)
