"""How many workers this machine can carry."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path

import psutil

WORKER_BYTES = 3 * 2**29  # on the host, and on a GPU, where each holds a CUDA context of its own
MOST_FOR_A_GPU = 16


def default_size(free_on_gpus: Sequence[int] = (), groups: Path = Path("/sys/fs/cgroup")) -> int:
    """One for each core, as far as memory goes. A container's limits count, which `groups` holds."""
    limits: list[float] = [len(os.sched_getaffinity(0)), psutil.virtual_memory().available // WORKER_BYTES]
    if len(quota := _numbers(groups / "cpu.max")) == 2:
        limits.append(math.ceil(quota[0] / quota[1]))
    limits += [most // WORKER_BYTES for most in _numbers(groups / "memory.max")]
    if free_on_gpus:  # they all get as many
        limits.append(len(free_on_gpus) * min(MOST_FOR_A_GPU, min(free_on_gpus) // WORKER_BYTES))
    return max(1, int(min(limits)))


def _numbers(path: Path) -> list[int]:
    try:
        return [int(word) for word in path.read_text().split() if word.isdigit()]
    except OSError:
        return []
