"""What KernelBench's versions share."""

from collections.abc import Callable

import torch
from _inputs import UNIFORM, Distribution
from _shapes import round_sizes
from _trial import Agrees, Kernel, Trial

from mutkern import Problem

SEED, TRIALS = 42, 5


def allclose(candidate: torch.Tensor, reference: torch.Tensor, tolerance: float) -> bool:
    """Compares as KernelBench does. It passes the reference first, so rtol scales with the candidate."""
    if (candidate.shape, candidate.dtype) != (reference.shape, reference.dtype):
        return False
    return torch.allclose(reference, candidate, rtol=tolerance, atol=tolerance)


def at_precision(agrees: Callable[[torch.Tensor, torch.Tensor, bool], bool], problem: Problem) -> Agrees:
    """Tells `agrees` whether the problem has any tensor below 32 bits.

    A KernelBench run has one precision, so one such tensor loosens the tolerance of every output.
    """
    specs = (*problem.inputs.values(), *problem.outputs.values())
    narrow = any(spec.dtype.is_floating_point and spec.dtype.itemsize < 4 for spec in specs)
    return lambda candidate, reference: agrees(candidate, reference, narrow)


def run_trial(kernel: Kernel, problem: Problem, agrees: Agrees, values: Distribution = UNIFORM) -> None:
    trial = Trial.drawn(problem, lambda: values.draw(problem, round_sizes(problem)))
    trial.judge(kernel(*trial.inputs), agrees)


def run_trials(kernel: Kernel, problem: Problem, agrees: Agrees) -> None:
    torch.manual_seed(SEED)
    for seed in [int(torch.randint(2**32 - 1, (1,))) for _ in range(TRIALS)]:
        torch.manual_seed(seed)
        run_trial(kernel, problem, agrees)
