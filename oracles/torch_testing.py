"""A minimal unit test: one normal random input of a round shape, and `assert_close` with its defaults.

Source: pytorch/pytorch, torch/testing/_comparison.py. It calls the installed `torch.testing.assert_close`.

Departures: torch prescribes no inputs. 8-bit floats are compared as float32, so in effect exactly.
"""

import torch
from _inputs import NORMAL
from _shapes import round_sizes
from _trial import Kernel, Trial, in_each_form

from mutkern import Problem


def agrees(candidate: torch.Tensor, reference: torch.Tensor) -> bool:
    try:
        torch.testing.assert_close(candidate, reference)
    except AssertionError:
        return False
    return True


@in_each_form
def check(kernel: Kernel, problem: Problem) -> None:
    torch.manual_seed(0)
    trial = Trial.drawn(problem, lambda: NORMAL.draw(problem, round_sizes(problem)))
    trial.judge(kernel(*trial.inputs), agrees)
