"""Lets a checker ask for another order of warps."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from mutkern.corpus.program import Program
from mutkern.corpus.recipe import SCHEDULES
from mutkern.device import choose, open_device
from mutkern.device.base import RunOptions
from mutkern.device.runner import Runner
from mutkern.errors import MutkernError


def with_schedule(kernel: Callable[..., Any], schedule: str) -> Callable[..., Any]:
    """The kernel with its warps held back, in a "forward", "reverse" or "shuffled" order, to show races.

    Outside an audit it reaches the Triton kernels that `kernel` launches, and leaves any others as they are.
    """
    if schedule not in SCHEDULES:
        raise MutkernError(f"there is no schedule {schedule!r}; there are: {', '.join(SCHEDULES)}")
    if (method := getattr(kernel, "with_schedule", None)) is not None:
        rescheduled: Callable[..., Any] = method(schedule)
        return rescheduled

    def run_with_schedule(*inputs: Any) -> Any:
        on_gpu = any(isinstance(x, torch.Tensor) and x.is_cuda for x in inputs)
        device = open_device(choose("cuda" if on_gpu else "cpu"))
        return Runner(Program(Path(), ()), device, function=kernel)(inputs, RunOptions(schedule=schedule))[0]

    return run_with_schedule
