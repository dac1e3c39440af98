"""KernelBench until November 2025: five inputs from U[0,1) at one round shape, and `allclose` at 1e-2.

Source: ScalingIntelligence/KernelBench at 4413094, the parent of 2c3dbda, src/eval.py.

Departures: several outputs are compared one by one.
"""

import torch
from _kernelbench import allclose, run_trials
from _trial import Kernel, in_each_form

from mutkern import Problem


def agrees(candidate: torch.Tensor, reference: torch.Tensor) -> bool:
    return allclose(candidate, reference, 1e-2)


@in_each_form
def check(kernel: Kernel, problem: Problem) -> None:
    run_trials(kernel, problem, agrees)
