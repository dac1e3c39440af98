"""The MoE track of the MLSys 2026 FlashInfer contest: 90% of the elements must be within 1, or within 30%.

Source: the flags in flashinfer-ai/flashinfer-bench-starter-kit at 1e051af, EVALUATION.md, for
flashinfer-ai/flashinfer-bench at 40e6ca7, flashinfer_bench/bench/evaluators/lowbit.py.

Departures: those of flashinfer_bench.py; the workloads share a process. The contest's outputs are in the
thousands and more, so the absolute tolerance of 1 forgives more here, where they are smaller.
"""

import torch
from _flashinfer import matches, run_workloads
from _trial import Kernel, in_each_form

from mutkern import Problem


def agrees(candidate: torch.Tensor, reference: torch.Tensor) -> bool:
    return matches(candidate, reference, atol=1, rtol=0.3, share=0.9)


@in_each_form
def check(kernel: Kernel, problem: Problem) -> None:
    run_workloads(kernel, problem, agrees)
