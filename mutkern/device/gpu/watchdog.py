"""Distinguishes a deadlocked kernel from a stalled GPU, which says nothing about the kernel."""

import time

from cuda.bindings import driver as cu

from mutkern.device.gpu.driver import checked, create_context, current_context

_FIRST_WAIT_SECONDS, _ROUND_SECONDS = 1.0, 0.05
_MAX_ROUND_SECONDS = 0.25  # any more time in one round counts as a stall


def ends_within(seconds: float, stream: int = 0) -> bool:
    """Waits for a stream, and returns False if its kernel does not end in time.

    After the first second, it counts only time in which a second context makes progress. Contexts time-slice
    the GPU, so the kernel could also run in that time, and a stalled driver is not taken for a deadlock.
    """
    if _poll(elapsed := _FIRST_WAIT_SECONDS, stream):
        return True
    probe = _ProbeContext()
    while elapsed < seconds:
        began = time.monotonic()
        probe.run_probe()
        if _poll(_ROUND_SECONDS, stream):
            probe.destroy()  # in every other case the worker is replaced
            return True
        elapsed += min(time.monotonic() - began, _MAX_ROUND_SECONDS)
    return False


def _poll(seconds: float, stream: int) -> bool:
    start = time.monotonic()
    while (result := cu.cuStreamQuery(stream))[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
        if (waited := time.monotonic() - start) > seconds:
            return False
        time.sleep(min(waited / 8, 0.01))
    checked(result)
    return True


class _ProbeContext:
    """A second context on the same GPU, whose small jobs show that the GPU still responds."""

    def __init__(self) -> None:
        self._context = create_context()
        try:
            self._word = checked(cu.cuMemAlloc(4))
        finally:
            cu.cuCtxPopCurrent()

    def run_probe(self) -> None:
        with current_context(self._context):
            checked(cu.cuMemsetD32(self._word, 0, 1))
            checked(cu.cuCtxSynchronize())

    def destroy(self) -> None:
        checked(cu.cuCtxDestroy(self._context))
