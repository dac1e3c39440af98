"""Chooses the number of workers from this machine's cores and memory."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import psutil

WORKER_BYTES = 3 * 2**29  # needed on the host, and also on the GPU, where each worker has a CUDA context
MAX_WORKERS_PER_GPU = 16


def default_size(free_on_gpus: Sequence[int] = (), cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Returns one worker for each core, or fewer if memory is short or a container's cgroup sets limits."""
    limits: list[float] = [len(os.sched_getaffinity(0)), psutil.virtual_memory().available // WORKER_BYTES]
    if len(quota := _numbers(cgroup / "cpu.max")) == 2:
        limits.append(math.ceil(quota[0] / quota[1]))
    limits += [limit // WORKER_BYTES for limit in _numbers(cgroup / "memory.max")]
    if free_on_gpus:  # every GPU gets the same number of workers
        limits.append(len(free_on_gpus) * min(MAX_WORKERS_PER_GPU, min(free_on_gpus) // WORKER_BYTES))
    return max(1, int(min(limits)))


def _numbers(path: Path) -> list[int]:
    try:
        return [int(word) for word in path.read_text().split() if word.isdigit()]
    except OSError:
        return []
