"""FlashInfer-Bench's `time_runnable`, on the inputs of its trials of correctness, with its default counts."""

import torch

from mutkern.timing.gpu import Kernel
from mutkern.timing.harness import check_first, importing

with importing("FlashInfer-Bench", "Run `pip install flashinfer-bench cupti-python`"):
    import cupti  # noqa: F401 (without it, the harness would fall back to another timer)
    from flashinfer_bench.bench.timing import time_runnable


def measure(kernel: Kernel, x: torch.Tensor) -> float:
    check_first(kernel, inputs := [torch.randn_like(x) for _ in range(3)])
    times = [time_runnable(kernel, [each], 10, 50, str(x.device)) for each in inputs]
    return float(sum(times)) / len(times) / 1e3
