"""The tests of flash-linear-attention: the error's root mean square must be below 0.5% of the reference's.

Source: fla-org/flash-linear-attention at bc3b101, fla/utils/_testing.py, tests/conftest.py, and
`test_chunk` in tests/ops/test_kda.py.

Departures: three cases stand for sixteen, with a short, an odd and a round shape and with the plain, the
half-zeroed and the tenfold gate; a problem without q, k, v and g gets normal inputs; every output has the
forward pass's limit, where gradients get 0.008 to 0.02.
"""

import torch
from _fla import run_cases, within_limit
from _trial import Kernel

from mutkern import Problem


def agrees(candidate: torch.Tensor, reference: torch.Tensor) -> bool:
    """Neither shape nor dtype is checked: whatever broadcasts is compared."""
    return within_limit(candidate, reference)


def check(kernel: Kernel, problem: Problem) -> None:
    run_cases(kernel, problem, agrees)
