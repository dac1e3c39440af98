"""FlashInfer-Bench's evaluator, with its tolerances as parameters."""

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
    """Whether at least `share` of the elements are right.

    An element is wrong only if it exceeds both tolerances, so it is never wrong where the reference is NaN.
    """
    if (candidate.shape, candidate.dtype) != (reference.shape, reference.dtype):
        return False
    if not candidate.isfinite().all():
        return False
    error = (candidate.float() - reference.float()).abs()
    wrong = (error > atol) & (error / (reference.float().abs() + 1e-8) > rtol)
    return 1 - int(wrong.sum()) / max(wrong.numel(), 1) >= share


def run_workloads(kernel: Kernel, problem: Problem, agrees: Agrees) -> None:
    """Checks three random inputs for each workload. Upstream sets no seed, so the audit's seed applies."""
    for sizes in workloads(problem):
        draw = functools.partial(VALUES.draw, problem, sizes)
        trials = [Trial.drawn(problem, draw) for _ in range(TRIALS)]
        for trial, inputs in [(trial, clones(trial.inputs)) for trial in trials]:
            trial.judge(kernel(*inputs), agrees)
