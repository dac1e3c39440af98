"""The tests of flash-linear-attention: the RMS error must be below 0.5% of the reference's RMS.

Source: fla-org/flash-linear-attention at bc3b101, fla/utils/_testing.py, tests/conftest.py, and `test_chunk`
in tests/ops/test_kda.py.

Departures: it runs three cases, where upstream runs sixteen. They have a short, an odd and a round shape,
with the plain, the half-zeroed and the tenfold gate. A problem without q, k, v and g gets normal inputs.
Every output has the limit of the forward pass, where upstream gives gradients 0.008 to 0.02.
"""

import torch
from _fla import run_cases, within_limit
from _trial import Kernel, in_each_form

from mutkern import Problem


def agrees(candidate: torch.Tensor, reference: torch.Tensor) -> bool:
    """Neither shape nor dtype is checked: whatever broadcasts is compared."""
    return within_limit(candidate, reference)


@in_each_form
def check(kernel: Kernel, problem: Problem) -> None:
    run_cases(kernel, problem, agrees)
