"""KernelBench-Verified: KernelBench at 1e-3, then four hidden inputs scaled by 1, 3, 0.01 and -1.

Source: facebookresearch/kernel_bench_verified at 3fdf6fe, src/eval.py and hidden_tests/.

Departures: inputs keep their dtypes; several outputs are compared one by one; an input whose legal
values have one sign keeps it; `KB_FP32_TOL` is not read.
"""

import contextlib

import torch
from _inputs import Distribution
from _kernelbench import allclose, at_precision, run_trial, run_trials
from _trial import Kernel, NoAnswer, in_each_form

from mutkern import Problem

HIDDEN_FACTORS = (1, 3, 0.01, -1)


def agrees(candidate: torch.Tensor, reference: torch.Tensor, narrow: bool = False) -> bool:
    return allclose(candidate, reference, 1e-2 if narrow or reference.itemsize == 2 else 1e-3)


def scaled(factor: float) -> Distribution:
    return Distribution(lambda shape: factor * torch.rand(shape), reach=max(1, factor))


@in_each_form
def check(kernel: Kernel, problem: Problem) -> None:
    compare = at_precision(agrees, problem)
    run_trials(kernel, problem, compare)
    for factor in HIDDEN_FACTORS:
        with contextlib.suppress(NoAnswer):  # a hidden case on which the reference fails is passed
            run_trial(kernel, problem, compare, scaled(factor))
