"""FlashInfer-Bench: three normal random inputs per workload. Each element must be within 0.01 or 1%.

Source: flashinfer-ai/flashinfer-bench at 40e6ca7, flashinfer_bench/bench/utils.py, evaluators/default.py and
eval_config.yaml.

Departures: three synthetic workloads replace the recorded ones, and their indices and scalars are sampled
again in each trial. If "moe" is a word of a problem's name, it counts as a mixture of experts, and only 95%
of its elements must match. The evaluators for particular operators and the timed calls are left out.
"""

import functools

import torch
from _flashinfer import matches, run_workloads
from _trial import Kernel, in_each_form

from mutkern import Problem


def agrees(candidate: torch.Tensor, reference: torch.Tensor, moe: bool = False) -> bool:
    return matches(candidate, reference, atol=1e-2, rtol=1e-2, share=0.95 if moe else 1)


@in_each_form
def check(kernel: Kernel, problem: Problem) -> None:
    moe = "moe" in problem.name.lower().replace("-", "_").split("_")
    run_workloads(kernel, problem, functools.partial(agrees, moe=moe))
