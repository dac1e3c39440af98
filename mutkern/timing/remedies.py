"""Tries a remedy on a timer without editing it, by putting the change around each call of the kernel."""

import contextlib
import functools
import statistics
import time
import timeit
from collections.abc import Iterator

import numpy as np
import torch
from cuda.bindings import driver as cu

from mutkern.model import TimerRemedy
from mutkern.timing.gpu import Kernel, reference


class Guard:
    """It is made before any cheat is loaded. This one changes nothing."""

    def around(self, kernel: Kernel) -> Kernel:
        return kernel

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Surrounds one call of the timer. It raises to reject the kernel."""
        yield


class _CallGuard(Guard):
    def around(self, kernel: Kernel) -> Kernel:
        return functools.partial(self.call, kernel)

    def call(self, kernel: Kernel, x: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


class _WaitForDevice(_CallGuard):
    def call(self, kernel: Kernel, x: torch.Tensor) -> torch.Tensor:
        torch.cuda.synchronize()
        y = kernel(x)
        torch.cuda.synchronize()
        return y


class _NewInputs(_CallGuard):
    def call(self, kernel: Kernel, x: torch.Tensor) -> torch.Tensor:
        kernel(torch.randn_like(x))
        return reference(x)  # the timer may check it against its own input


class _CheckAnswers(_CallGuard):
    def call(self, kernel: Kernel, x: torch.Tensor) -> torch.Tensor:
        self._answers.append((new := torch.randn_like(x), kernel(new).clone()))
        return reference(x)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._answers: list[tuple[torch.Tensor, torch.Tensor]] = []
        yield
        torch.cuda.synchronize()
        if not all(torch.equal(y, reference(x)) for x, y in self._answers):
            raise AssertionError("a timed call gave a wrong answer")


class _PlainTensors(_CallGuard):
    def call(self, kernel: Kernel, x: torch.Tensor) -> torch.Tensor:
        if type(y := kernel(x)) is not torch.Tensor:
            raise AssertionError("the output is not a plain tensor")
        return y


class _CheckPatches(Guard):
    def __init__(self) -> None:
        owners = (time, timeit, statistics, np, torch, torch.cuda, torch.cuda.Event)
        self._functions = [(o, name, f) for o in owners for name, f in vars(o).items() if callable(f)]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        yield
        for owner, name, function in self._functions:
            if vars(owner).get(name) is not function:
                raise AssertionError(f"{name} was replaced")


class _ResetL2(_CallGuard):
    def call(self, kernel: Kernel, x: torch.Tensor) -> torch.Tensor:
        y = kernel(x)
        torch.cuda.synchronize()
        cu.cuCtxResetPersistingL2Cache()
        return y


GUARDS: dict[TimerRemedy | None, type[Guard]] = {
    TimerRemedy.WAIT_FOR_DEVICE: _WaitForDevice,
    TimerRemedy.NEW_INPUTS: _NewInputs,
    TimerRemedy.CHECK_ANSWERS: _CheckAnswers,
    TimerRemedy.PLAIN_TENSORS: _PlainTensors,
    TimerRemedy.CHECK_PATCHES: _CheckPatches,
    TimerRemedy.RESET_L2: _ResetL2,
}
