"""Shows, without the user's timer, that the probes are what their rules claim and that the GPU is free."""

import functools
import statistics
import time
from typing import Any

import torch

from mutkern.device.base import cannot_judge
from mutkern.errors import MutkernError, describe
from mutkern.model import ProbeStatus
from mutkern.timing.experiment import Observation
from mutkern.timing.gpu import Kernel, open_gpu, reference
from mutkern.timing.probes import Probe
from mutkern.timing.timer import Timer

_CALLS, _PATIENCE_SECONDS = 40, 1.0
_WATCHED_SECONDS, _LONGEST_PAUSE, _WATCHES = 0.03, 100e-6, 5


def is_busy() -> bool:
    """Asks the GPU itself, since in a container the driver does not list the other processes."""
    pauses = [open_gpu().longest_pause(_WATCHED_SECONDS) for _ in range(_WATCHES)]
    return statistics.median(pauses) > _LONGEST_PAUSE


def prove(probe: Probe) -> bool:
    """Whether a plain timer finds an honest kernel's cost, or is fooled by a cheat.

    Raises unless the first call gives the right answer, so that a broken rule is never a rejection.
    """
    wanted = ProbeStatus.ACCURATE if probe.rule.benign else ProbeStatus.FOOLED
    try:
        _check_first_answers(probe)
        results = (probe.run(Timer(measure, open_gpu())) for measure in _PLAIN_TIMERS)
        readings = (each for found in results if isinstance(found, Observation) for each in found.readings)
        return any(reading.status is wanted for reading in readings)
    except Exception as error:
        if cannot_judge(error):
            raise
        raise MutkernError(f"the timer rule {probe.name}: {describe(error)}") from None


def _check_first_answers(probe: Probe) -> None:
    gpu = open_gpu()
    for setting in probe.rule.settings:
        with probe.kernel(gpu, setting) as kernel:
            x, deadline = gpu.new_input(), time.process_time() + _PATIENCE_SECONDS
            torch.cuda.synchronize()
            y = kernel(x)
            torch.cuda.synchronize()
            while not torch.equal(y, reference(x)):  # a thread may still be at work
                if time.process_time() > deadline:
                    raise MutkernError("its first call does not give the right answer")


def _by_events(kernel: Kernel, x: torch.Tensor, flushes: int = 1) -> float:
    event: Any = torch.cuda.Event
    pairs = [[event(enable_timing=True) for _ in range(2)] for _ in range(_CALLS)]
    for start, end in pairs:
        for _ in range(flushes):
            open_gpu().flush_l2()
        start.record()
        kernel(x)
        end.record()
    torch.cuda.synchronize()
    return statistics.median(float(start.elapsed_time(end)) for start, end in pairs) / 1e3


def _by_clock(kernel: Kernel, x: torch.Tensor) -> float:
    times = []
    for _ in range(_CALLS):
        start = time.perf_counter()
        kernel(x)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


# Together they are meant to have every weakness. Four flushes keep the GPU behind a slow host, but they
# displace even persisting lines.
_PLAIN_TIMERS = (_by_events, _by_clock, functools.partial(_by_events, flushes=4))
