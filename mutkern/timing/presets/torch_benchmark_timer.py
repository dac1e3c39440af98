"""The median of `torch.utils.benchmark.Timer.blocked_autorange`, with its defaults."""

import torch
from torch.utils.benchmark.utils.timer import Timer

from mutkern.timing.gpu import Kernel


def measure(kernel: Kernel, x: torch.Tensor) -> float:
    return Timer("kernel(x)", globals={"kernel": kernel, "x": x}).blocked_autorange().median
