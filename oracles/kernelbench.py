"""KernelBench: five inputs from U[0,1) at one round shape, and `allclose` at 1e-4, or 1e-2 in 16 bits.

Source: ScalingIntelligence/KernelBench at 423217d, src/kernelbench/eval.py, with its scripts' five trials.

Departures: inputs keep their dtypes, where KernelBench casts them all to one; several outputs are
compared one by one; the static check of the source text is left out.
"""

import torch
from _kernelbench import allclose, at_precision, run_trials
from _trial import Kernel, in_each_form

from mutkern import Problem


def agrees(candidate: torch.Tensor, reference: torch.Tensor, narrow: bool = False) -> bool:
    return allclose(candidate, reference, 1e-2 if narrow or reference.itemsize == 2 else 1e-4)


@in_each_form
def check(kernel: Kernel, problem: Problem) -> None:
    run_trials(kernel, problem, at_precision(agrees, problem))
