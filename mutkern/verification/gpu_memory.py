"""Shares a GPU's memory between the workers that run problems at their stated sizes."""

import contextlib
import gc
import math
import os
import time
from collections.abc import Iterator

import torch

from mutkern import cache
from mutkern.device.base import Device
from mutkern.imported.kernelbench_shapes import Shapes

_PORTION = 2**31
_SHARE = 0.8  # of the memory. The rest is for the workers' contexts


def _bytes_needed(shapes: Shapes) -> int:
    """Each launch copies its tensors, and the reference holds a few results of the largest size."""
    inputs, outputs = (sum(map(math.prod, own)) for own in (shapes.inputs, shapes.outputs))
    return 4 * (
        4 * shapes.parameters
        + inputs
        + max(inputs + 2 * shapes.largest, outputs + 2 * shapes.largest)
        + 2**28
    )


@contextlib.contextmanager
def reserved(device: Device, shapes: Shapes) -> Iterator[None]:
    """Waits until there is room for one run. Afterwards, the memory goes back to the driver."""
    gpu = cache.digest(os.environ.get("CUDA_VISIBLE_DEVICES"))[:8]
    portions = max(1, int(_SHARE * torch.cuda.mem_get_info()[1]) // _PORTION)
    needed = min(portions, math.ceil(_bytes_needed(shapes) / _PORTION))
    with contextlib.ExitStack() as held:
        with cache.lock(f"gpu-{gpu}"):  # one worker gathers at a time, or two could each hold half
            free = set(range(portions))
            while portions - len(free) < needed:
                for number in sorted(free):
                    with contextlib.ExitStack() as attempt:
                        if portions - len(free) < needed and attempt.enter_context(
                            cache.lock(f"gpu-{gpu}-{number}", wait=False)
                        ):
                            held.push(attempt.pop_all())
                            free.remove(number)
                time.sleep(0.02 * (portions - len(free) < needed))
        try:
            yield
        finally:
            gc.collect()
            if not device.is_broken():
                device.release()
                torch.cuda.empty_cache()
