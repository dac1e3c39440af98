"""Triton's `do_bench_cudagraph`, with its defaults."""

import torch
import triton.testing

from mutkern.timing.gpu import Kernel


def measure(kernel: Kernel, x: torch.Tensor) -> float:
    return float(triton.testing.do_bench_cudagraph(lambda: kernel(x))) / 1e3
