"""The tests of flash-linear-attention as its CI runs them: an error below 1%, or at most 0.3, only warns.

Source: fla-org/flash-linear-attention at bc3b101, fla/utils/_testing.py with FLA_CI_ENV=1.

Departures: those of fla.py.
"""

import torch
from _fla import errors, run_cases
from _trial import Kernel, in_each_form

from mutkern import Problem


def agrees(candidate: torch.Tensor, reference: torch.Tensor) -> bool:
    largest, ratio = errors(candidate, reference)
    return largest <= 0.3 or ratio < 0.01


@in_each_form
def check(kernel: Kernel, problem: Problem) -> None:
    run_cases(kernel, problem, agrees)
