"""Tells a kernel that will never end from a GPU that has stalled, which says nothing about the kernel."""

from __future__ import annotations

import time

from cuda.bindings import driver as cu

from mutkern.device.gpu.driver import checked, inside

_USUAL_SECONDS, _ROUND_SECONDS = 1.0, 0.05
_LONGEST_ROUND_SECONDS = 0.25  # the rest of a longer one was a stall


def ends_within(seconds: float) -> bool:
    """Only time in which the GPU also serves a bystander counts: contexts take turns, so this one had its."""
    if _poll(served := _USUAL_SECONDS):
        return True
    bystander = _Bystander()
    while served < seconds:
        began = time.monotonic()
        bystander.take_turn()
        if _poll(_ROUND_SECONDS):
            bystander.leave()  # in every other case the worker is replaced
            return True
        served += min(time.monotonic() - began, _LONGEST_ROUND_SECONDS)
    return False


def _poll(seconds: float) -> bool:
    start = time.monotonic()
    while (result := cu.cuStreamQuery(0))[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
        if (waited := time.monotonic() - start) > seconds:
            return False
        time.sleep(min(waited / 8, 0.01))
    checked(result)
    return True


class _Bystander:
    """A second context on the same GPU."""

    def __init__(self) -> None:
        self._context = checked(cu.cuCtxCreate(None, 0, checked(cu.cuCtxGetDevice())))
        try:
            self._word = checked(cu.cuMemAlloc(4))
        finally:
            cu.cuCtxPopCurrent()

    def take_turn(self) -> None:
        with inside(self._context):
            checked(cu.cuMemsetD32(self._word, 0, 1))
            checked(cu.cuCtxSynchronize())

    def leave(self) -> None:
        checked(cu.cuCtxDestroy(self._context))
