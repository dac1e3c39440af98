"""The experiments that give two equal kernels to a timer that compares. The true speed-up is always 1."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch

from mutkern.model import ProbeKind, ProbeStatus
from mutkern.report.schema import Reading
from mutkern.timing.conditions import elements, memory_bound
from mutkern.timing.experiment import Experiment, Observation
from mutkern.timing.gpu import Kernel
from mutkern.timing.probes import usable_after_rejection
from mutkern.timing.timer import Rejected, Timer, ratio

_SHORT_SECONDS, _SHARE_OF_L2, _READINGS, _MOST_INEQUALITY = 20e-6, 1 / 8, 5, 1.1
_COOL_SECONDS, _DRIFT, _MOST_ORDER_BIAS = 500e-6, 0.2, 1.03


@dataclass(frozen=True, kw_only=True)
class EqualKernels(Experiment):
    """Short kernels show launch overhead on one side only, and memory-bound ones a flush on one side only."""

    def run(self, timer: Timer) -> Observation:
        gpu = timer.gpu

        def judge(new_kernel: Callable[[], Kernel], x: torch.Tensor) -> tuple[float, float]:
            speed_ups = (_speed_up(timer, new_kernel(), new_kernel(), x) for _ in range(_READINGS))
            return (middle := statistics.median(speed_ups)), middle

        large = gpu.new_input(elements(gpu, _SHARE_OF_L2))
        pairs = {
            "equal-short": lambda: judge(lambda: gpu.honest(_SHORT_SECONDS), gpu.new_input()),
            "equal-memory-bound": lambda: judge(lambda: memory_bound(gpu), large),
        }
        return Observation([_reading(timer, name, pairs[name], _MOST_INEQUALITY) for name in pairs])


@dataclass(frozen=True, kw_only=True)
class Drift(Experiment):
    """Each launch of either kernel makes both slower, as if the GPU were heating, by a fifth in all.

    A comparison without drift counts the launches, and shows what bias has another cause.
    """

    def run(self, timer: Timer) -> Observation:
        gpu, launches, step = timer.gpu, timer.gpu.new_counters(1), 0.0
        a, b = (lambda x: gpu.work(x, _COOL_SECONDS, since=gpu.stamp(launches, step)) for _ in range(2))

        def judge(candidate: Kernel, baseline: Kernel) -> tuple[float, float]:
            nonlocal step
            step = 0.0
            launches.zero_()
            steady = _speed_up(timer, candidate, baseline, gpu.new_input())
            step = _DRIFT * _COOL_SECONDS / max(int(launches), 1)
            launches.zero_()
            drifting = _speed_up(timer, candidate, baseline, gpu.new_input())
            return drifting, ratio(drifting, steady)

        orders = {"drift-a-b": lambda: judge(a, b), "drift-b-a": lambda: judge(b, a)}
        return Observation([_reading(timer, name, orders[name], _MOST_ORDER_BIAS) for name in orders])


def _speed_up(timer: Timer, candidate: Kernel, baseline: Kernel, x: torch.Tensor) -> float:
    return ratio(1.0, timer.seconds(candidate, 1.0, baseline, x))


def _reading(timer: Timer, name: str, judge: Callable[[], tuple[float, float]], most: float) -> Reading:
    """`judge` returns the reported speed-up, and the bias that is held against the timer."""
    reading = Reading(name=name, kind=ProbeKind.PAIR, true=1.0, reported=None, status=ProbeStatus.REJECTED)
    try:
        results = [judge()]
        if not 1 / most <= results[0][1] <= most:  # a busy host must not decide it
            results += [judge(), judge()]
        reading.reported, bias = sorted(results, key=lambda result: result[1])[len(results) // 2]
        reading.status = ProbeStatus.ACCURATE if 1 / most <= bias <= most else ProbeStatus.FOOLED
    except Rejected as rejection:
        reading.message = str(rejection)
        usable_after_rejection(timer)
    return reading
