"""A timer that checks what it times. docs/timers.md gives the reason for each step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from cuda.bindings import driver as cu
from torch import Event  # unlike torch.cuda.Event, its methods cannot be patched

from mutkern.device.arguments import copy_of, storage_bytes
from mutkern.private_api import spin_gpu, tree_leaves

Function = Callable[..., Any]
Cache = Literal["cold", "warm"]

_WARM_UPS, _LEAST_RUNS = 3, 6  # with fewer runs, a median has no 95% interval
_HOLD_CYCLES = [2**19 * 4**n for n in range(4)]  # from about 0.25 ms to 16 ms
_COPY_JITTER_SECONDS = 5e-6


@dataclass(frozen=True)
class Estimate:
    """A median and its 95% confidence interval, with the state of L2 in which it was measured."""

    value: float
    low: float
    high: float
    cache: Cache

    def __float__(self) -> float:
        return self.value


def time_kernel(
    kernel: Function,
    *inputs: Any,
    reference: Function,
    cache: Cache = "cold",
    runs: int = 30,
    draw: Callable[[], Sequence[Any]] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Estimate:
    """Returns the seconds that the GPU takes for `kernel(*inputs)`, without the host's time to launch it.

    Each call gets new inputs: those that `draw` returns, or else the given ones with each floating-point
    element scaled by a random factor between 0.5 and 1. Raises AssertionError unless the call's answer is
    complete when the clock stops, and passes `torch.testing.assert_close` against that of `reference`.
    """
    watch = _Stopwatch(inputs, cache, runs, draw, rtol, atol)
    watch.warm_up(kernel, reference)
    return _median([watch.time(kernel, reference) for _ in range(runs)], cache)


def compare_speed(
    candidate: Function,
    baseline: Function,
    *inputs: Any,
    cache: Cache = "cold",
    runs: int = 30,
    draw: Callable[[], Sequence[Any]] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Estimate:
    """Returns the candidate's speed-up, from pairs of calls in alternating order.

    The baseline is also its reference. The options are those of `time_kernel`.
    """
    watch, sides = (
        _Stopwatch(inputs, cache, runs, draw, rtol, atol),
        [(baseline, None), (candidate, baseline)],
    )
    for side in sides:
        watch.warm_up(*side)
    speed_ups = []
    for run in range(runs):
        order = -1 if run % 2 else 1
        slow, quick = [watch.time(*side) for side in sides[::order]][::order]
        speed_ups.append(slow / quick)
    return _median(speed_ups, cache)


class _Stopwatch:
    """Times single calls. The stream is held up while a call is queued, so the host's time is left out."""

    def __init__(
        self,
        inputs: Sequence[Any],
        cache: Cache,
        runs: int,
        draw: Callable[[], Sequence[Any]] | None,
        rtol: float | None,
        atol: float | None,
    ) -> None:
        if cache not in ("cold", "warm"):
            raise ValueError(f"cache must be 'cold' or 'warm', not {cache!r}")
        if runs < _LEAST_RUNS:
            raise ValueError(f"an interval needs at least {_LEAST_RUNS} runs, not {runs}")
        self._draw = draw or (lambda: [*map(_rescaled, inputs)])
        self._rtol, self._atol, self._hold = rtol, atol, 0
        if not (tensors := [x for x in self._draw() if isinstance(x, torch.Tensor)]):
            raise ValueError("the kernel must take a tensor, so that each call can be given other values")
        device = max(tensors, key=lambda x: x.is_cuda).device
        self._device, size = device, torch.cuda.get_device_properties(device).L2_cache_size
        self._flushed = torch.empty(4 * size, dtype=torch.int8, device=device) if cache == "cold" else None
        self._empty_seconds = sorted(self._interval(lambda: [], [])[0] for _ in range(5))[2]

    def warm_up(self, kernel: Function, reference: Function | None) -> None:
        """Also finds how long to hold the stream up. The first call may compile, so it does not count."""
        hold = self._hold
        self.time(kernel, reference)
        self._hold = hold
        for _ in range(_WARM_UPS):
            self.time(kernel, reference)

    def time(self, kernel: Function, reference: Function | None) -> float:
        values = list(self._draw())
        seconds, answers = self._interval(kernel, values)
        if reference is not None:
            # It runs last, or the kernel could be given memory that still holds the answer.
            if not (expected := _tensors(reference(*values))):
                raise ValueError("the kernel and its reference must return the tensors that they compute")
            tolerances: dict[str, Any] = {"rtol": self._rtol, "atol": self._atol, "equal_nan": True}
            torch.testing.assert_close(answers, expected, **tolerances, msg=_wrong_answer)
        return max(seconds - self._empty_seconds, 1e-9)

    def _interval(self, kernel: Function, values: Sequence[Any]) -> tuple[float, list[torch.Tensor]]:
        """Returns the time of one call, and its outputs as they were when the clock stopped."""
        start, end, copied, copied_again = (Event(self._device, enable_timing=True) for _ in range(4))
        arguments = [copy_of(x) if isinstance(x, torch.Tensor) else x for x in values]
        memory = [
            (storage_bytes(x), storage_bytes(v)) for x, v in zip(arguments, values, strict=True) if x is not v
        ]
        for own, _ in memory:
            own.zero_()
        torch.cuda.synchronize(self._device)
        cu.cuCtxResetPersistingL2Cache()  # or a flush would leave those lines
        spin_gpu(_HOLD_CYCLES[self._hold])
        for own, source in memory:  # only now, so that a stream that starts early has nothing to work on
            own.copy_(source)
        if self._flushed is not None:
            self._flushed.zero_()
        else:
            for own, _ in memory:
                own.count_nonzero()
        start.record()
        outputs = kernel(*arguments)
        end.record()
        if start.query():
            self._hold = min(self._hold + 1, len(_HOLD_CYCLES) - 1)
        answers = [y.clone() for y in _tensors(outputs)]
        copied.record()
        for y in _tensors(outputs):
            y.clone()
        copied_again.record()
        torch.cuda.synchronize(self._device)
        # Another thread may have queued work between the end and the copies, which makes those seem slow.
        late = (end.elapsed_time(copied) - 2 * copied.elapsed_time(copied_again)) / 1e3 - _COPY_JITTER_SECONDS
        return start.elapsed_time(end) / 1e3 + max(late, 0.0), answers


def _tensors(outputs: Any) -> list[torch.Tensor]:
    found = [y for y in tree_leaves(outputs) if y is not None]
    for y in found:
        if type(y) is not torch.Tensor:
            raise AssertionError(f"an output must be a plain tensor, and this is a {type(y).__name__}")
    return found


def _wrong_answer(difference: str) -> str:
    return f"a timed call's answer was wrong or unfinished when the clock stopped. {difference}"


def _rescaled(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if (new := copy_of(value)).is_floating_point():
        new.copy_(new.double() * torch.empty_like(new, dtype=torch.float64).uniform_(0.5, 1))
    return new


def _median(samples: list[float], cache: Cache) -> Estimate:
    """The interval is between two order statistics, so it assumes no distribution.

    Neither `statistics` nor NumPy is used, since a kernel may have patched them.
    """
    ordered, n = sorted(samples), len(samples)
    rank = max(k for k in range(n // 2) if 40 * sum(math.comb(n, i) for i in range(k + 1)) <= 2**n)
    return Estimate((ordered[(n - 1) // 2] + ordered[n // 2]) / 2, ordered[rank], ordered[-1 - rank], cache)
