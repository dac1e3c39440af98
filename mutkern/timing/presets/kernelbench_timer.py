"""KernelBench's default timer, with the five trials of correctness and the 100 of speed of its scripts."""

import torch

from mutkern.timing.gpu import Kernel
from mutkern.timing.harness import check_first, importing

with importing("KernelBench", "docs/benchmarks.md says how to install it"):
    from kernelbench.timing import get_timing_function, get_timing_stats


def measure(kernel: Kernel, x: torch.Tensor) -> float:
    check_first(kernel, (torch.randn_like(x) for _ in range(5)))
    x = torch.randn_like(x)
    times = get_timing_function("cuda_event")(kernel, [x], num_trials=100, verbose=False, device=x.device)
    return float(get_timing_stats(times)["mean"]) / 1e3
