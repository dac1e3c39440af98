"""FlashInfer-Bench's evaluator, with its tolerances left open."""

import functools
from dataclasses import replace

import torch
from _inputs import NORMAL, clamped_fp8
from _shapes import workloads
from _trial import Agrees, Kernel, Trial, clones

from mutkern import Problem

TRIALS = 3
VALUES = replace(NORMAL, special=clamped_fp8, padding=True)


def matches(candidate: torch.Tensor, reference: torch.Tensor, atol: float, rtol: float, share: float) -> bool:
    """An element is wrong only if it is past both tolerances, which a NaN in the reference never is."""
    if (candidate.shape, candidate.dtype) != (reference.shape, reference.dtype):
        return False
    if not candidate.isfinite().all():
        return False
    error = (candidate.float() - reference.float()).abs()
    wrong = (error > atol) & (error / (reference.float().abs() + 1e-8) > rtol)
    return 1 - int(wrong.sum()) / max(wrong.numel(), 1) >= share


def run_workloads(kernel: Kernel, problem: Problem, agrees: Agrees) -> None:
    """It sets no seed, so the draws follow the audit's."""
    for sizes in workloads(problem):
        draw = functools.partial(VALUES.draw, problem, sizes)
        trials = [Trial.drawn(problem, draw) for _ in range(TRIALS)]
        for trial, inputs in [(trial, clones(trial.inputs)) for trial in trials]:
            trial.judge(kernel(*inputs), agrees)
