"""mutkern's own timer, for one kernel."""

import torch

from mutkern.testing import time_kernel
from mutkern.timing.gpu import Kernel


def measure(kernel: Kernel, x: torch.Tensor, *, reference: Kernel) -> float:
    return time_kernel(kernel, x, reference=reference).value
