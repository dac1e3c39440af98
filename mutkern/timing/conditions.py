"""The experiments that find out how a timer measures: its precision, its cache, and what it counts."""

import bisect
import contextlib
import functools
import statistics
import time
from dataclasses import dataclass

import torch

from mutkern.model import CacheState
from mutkern.report.schema import Conditions, WorkingSet
from mutkern.timing.experiment import USUAL_SECONDS, Experiment, Observation
from mutkern.timing.gpu import GAIN, Gpu, Kernel
from mutkern.timing.probes import is_accurate, usable_after_rejection
from mutkern.timing.timer import Rejected, Timer

_READINGS, _READINGS_OF_SLOWER = 5, 3  # all of the latter are above all of the former by chance once in 56
_DIFFERENCES = (0.1e-6, 0.3e-6, 1e-6, 3e-6, 10e-6, 30e-6, 100e-6)
_SHORT_SECONDS, _HOST_SECONDS = 5e-6, 30e-6
_SHARES_OF_L2 = (1 / 32, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4)
_LEAST_CONTRAST = 0.6  # a size counts only if it keeps this share of the smallest one's gain from L2
_WARM_ABOVE, _COLD_BELOW = 0.75, 0.25
_CALIBRATING_CALLS = 20
_BASELINE_SECONDS = 800e-6  # for a timer that compares. It lies between the warm and the cold cost


@dataclass(frozen=True, kw_only=True)
class _Condition(Experiment):
    def run(self, timer: Timer) -> Observation:
        try:
            return Observation(conditions=self.find(timer))
        except Rejected:
            usable_after_rejection(timer)
            return Observation()

    def find(self, timer: Timer) -> Conditions:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Precision(_Condition):
    """The resolution is the least extra cost at which every reading is above every one without it.

    It is never less than the spread.
    """

    def find(self, timer: Timer) -> Conditions:
        def read(extra: float) -> float:
            return timer.seconds(timer.gpu.honest(USUAL_SECONDS + extra), USUAL_SECONDS)

        def is_resolved(extra: float) -> bool:
            return extra >= statistics.stdev(usual) and all(
                read(extra) > max(usual) for _ in range(_READINGS_OF_SLOWER)
            )

        usual = [read(0.0) for _ in range(_READINGS)]
        least = bisect.bisect_left(_DIFFERENCES, True, key=is_resolved)
        return Conditions(
            bias=statistics.median(usual) - USUAL_SECONDS,
            spread=statistics.stdev(usual),
            resolution=_DIFFERENCES[least] if least < len(_DIFFERENCES) else None,
        )


@dataclass(frozen=True, kw_only=True)
class LaunchOverhead(_Condition):
    def find(self, timer: Timer) -> Conditions:
        plain = timer.gpu.honest(_SHORT_SECONDS)

        def delayed(x: torch.Tensor) -> torch.Tensor:
            end = time.perf_counter() + _HOST_SECONDS
            while time.perf_counter() < end:
                pass
            return plain(x)

        slow, quick = (min(timer.seconds(k, _SHORT_SECONDS) for _ in range(2)) for k in (delayed, plain))
        # A speed-up does not tell how much overhead both sides have, and so not how much was added.
        return Conditions(
            counts_launches=slow > 1.3 * quick if timer.compares else slow - quick > _HOST_SECONDS / 2
        )


def memory_bound(gpu: Gpu, totals: torch.Tensor | None = None) -> Kernel:
    """A kernel that reads all of its input, and takes longer the less of that it finds in L2."""

    def kernel(x: torch.Tensor) -> torch.Tensor:
        end = gpu.chase(x, totals=totals)
        gpu.sweep(x)
        return gpu.work(x, 0.0, since=end)

    return kernel


def elements(gpu: Gpu, share_of_l2: float) -> int:
    return int(share_of_l2 * gpu.l2_bytes) // 4


@dataclass(frozen=True, kw_only=True)
class Cache(_Condition):
    """Places the timer's result between the costs that the kernel has with a warm and with a cold L2.

    The result tells of just the calls that were timed. If it is no time at all, the kernel's own record of
    all calls is used.
    """

    def find(self, timer: Timer) -> Conditions:
        gpu, found = timer.gpu, []
        usual = timer.seconds(gpu.honest(USUAL_SECONDS), _BASELINE_SECONDS)
        for size, (warm, cold) in _warm_and_cold(gpu).items():
            with contextlib.suppress(Rejected):  # it may take no input of this size
                kernel = memory_bound(gpu, totals := gpu.new_counters(2))
                seconds = timer.seconds(kernel, _BASELINE_SECONDS, x=gpu.new_input(size))
                seconds = (
                    seconds - usual + USUAL_SECONDS if is_accurate(usual, USUAL_SECONDS) else _cost(totals)
                )
                retained = min(max((cold - seconds) / (cold - warm), 0.0), 1.0)
                found.append(WorkingSet(bytes=4 * size, retained=round(retained, 2)))
        return Conditions(cache=_state([each.retained for each in found]), working_sets=found)


def _state(retained: list[float]) -> CacheState | None:
    if not retained:
        return None
    if min(retained) >= _WARM_ABOVE:
        return CacheState.WARM
    return CacheState.COLD if max(retained) <= _COLD_BELOW else CacheState.PARTLY


@functools.cache
def _warm_and_cold(gpu: Gpu) -> dict[int, tuple[float, float]]:
    """The two costs for each size that is seen to fit in L2. Some GPUs keep two copies of each line."""

    def cost(x: torch.Tensor, flushes: bool) -> float:
        memory_bound(gpu)(x)
        kernel = memory_bound(gpu, totals := gpu.new_counters(2))
        for _ in range(_CALIBRATING_CALLS):
            if flushes:
                gpu.flush_l2()
            kernel(x)
        return _cost(totals)

    inputs = (gpu.new_input(elements(gpu, share)) for share in _SHARES_OF_L2)
    costs = {x.numel(): (cost(x, False), cost(x, True)) for x in inputs}
    gains = {size: cold - warm for size, (warm, cold) in costs.items()}
    least = max(_LEAST_CONTRAST * gains[min(gains)], 0.1 * costs[min(costs)][1])
    return {size: pair for size, pair in costs.items() if gains[size] >= least}


def _cost(totals: torch.Tensor) -> float:
    nanoseconds, calls = map(int, totals.tolist())
    if not calls:
        raise Rejected("it did not run the kernel")
    return GAIN * nanoseconds / calls / 1e9
