"""mutkern's own timer, for a candidate and its baseline."""

import torch

from mutkern.testing import compare_speed
from mutkern.timing.gpu import Kernel


def compare(candidate: Kernel, baseline: Kernel, x: torch.Tensor) -> float:
    return compare_speed(candidate, baseline, x).value
