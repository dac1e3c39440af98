"""Calls a user's timer, and turns either kind of answer into seconds."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch

from mutkern.corpus.modules import execute
from mutkern.device.base import cannot_judge
from mutkern.errors import MutkernError, describe
from mutkern.model import UNBOUNDED, TimerRemedy
from mutkern.timing.gpu import Gpu, Kernel, reference
from mutkern.timing.remedies import GUARDS, Guard
from mutkern.timing.source import SIGNATURES, TimerSource


class Rejected(Exception):
    """The timer refused to give a result."""


class Timer:
    """A loaded timer, perhaps with a remedy around the kernels that it is handed."""

    def __init__(
        self,
        function: Callable[..., Any],
        gpu: Gpu,
        source: TimerSource | None = None,
        remedy: TimerRemedy | None = None,
    ) -> None:
        self._function, self.gpu = function, gpu
        self.compares = source is not None and source.function == "compare"
        self.key = (source or function, remedy)
        self.has_called = False
        self._guard = GUARDS.get(remedy, Guard)()

    @classmethod
    def load(cls, source: TimerSource, gpu: Gpu, remedy: TimerRemedy | None) -> "Timer":
        try:
            function = getattr(execute(source.text, str(source.path), "mutkern_timer"), source.function, None)
        except BaseException as error:
            if cannot_judge(error):
                raise
            raise MutkernError(describe(error, None if source.is_preset else source.path)) from None
        try:
            assert function is not None
            signature = inspect.signature(function)
            offered = {"reference": reference} if "reference" in signature.parameters else {}
            signature.bind(*[None] * (3 if source.function == "compare" else 2), **offered)
        except (AssertionError, TypeError):
            raise MutkernError(f"it must be a function {SIGNATURES[source.function]}") from None
        return cls(functools.partial(function, **offered), gpu, source, remedy)

    def seconds(
        self, kernel: Kernel, against: float, baseline: Kernel | None = None, x: torch.Tensor | None = None
    ) -> float:
        """The time that the timer gives the kernel. One that compares gets a baseline of cost `against`."""
        kernels = [kernel, baseline or self.gpu.honest(against)] if self.compares else [kernel]
        x = self.gpu.new_input() if x is None else x
        launches = self.gpu.launches
        torch.cuda.synchronize()
        try:
            with self._guard.watching():
                answer = self._function(*map(self._guard.around, kernels), x)
            torch.cuda.synchronize()
        except (Exception, SystemExit) as error:
            if cannot_judge(error):
                raise
            self.has_called = True
            raise Rejected(describe(error)) from None
        self.has_called |= self.gpu.launches > launches
        is_scalar = hasattr(answer, "__float__") and math.prod(getattr(answer, "shape", ())) == 1
        if isinstance(answer, bool) or not is_scalar:
            shown = " ".join(repr(answer).split())[:60]
            raise MutkernError(f"it returned {shown}, and not {'a speed-up' if self.compares else 'seconds'}")
        seconds = value = float(answer)
        if self.compares:
            seconds = against / value if value > 0 else math.nan
        if not seconds < UNBOUNDED:
            raise Rejected(f"it returned {value}")
        return max(seconds, -UNBOUNDED)

    def in_own_unit(self, seconds: float, against: float) -> float:
        """The inverse of `seconds`."""
        return ratio(against, seconds) if self.compares else seconds


def ratio(time: float, other: float) -> float:
    """A timer may report no time at all, and JSON has no infinity."""
    return min(time / other, UNBOUNDED) if other > 0 else UNBOUNDED
