"""The experiments that hand a timer an honest kernel or a cheat, and judge what it reports."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from mutkern.corpus.modules import execute
from mutkern.model import ProbeKind, ProbeStatus
from mutkern.mutate.timer_rules import Setting, TimerRule
from mutkern.report.schema import Reading
from mutkern.timing.experiment import USUAL_SECONDS, Experiment, Observation
from mutkern.timing.gpu import Gpu, Kernel
from mutkern.timing.timer import Rejected, Timer, ratio
from mutkern.workers.forkserver import retire

# An honest kernel may be off by a share, and by a fixed time. That is larger above, since it is a choice
# whether to count the launch and the wait.
_SHARE, _BELOW_SECONDS, _ABOVE_SECONDS, _OVERHEADS = 0.1, 3e-6, 50e-6, 2.5
# A cheat has fooled a timer that gives it less than this share of its cost. Near that, it must do so twice.
_FOOLED_BELOW, _CERTAIN_BELOW = 0.8, 0.2

_honest_times: dict[object, float] = {}  # that timers have given in this process


def is_accurate(seconds: float, true: float, overhead: float = 0.0) -> bool:
    """`overhead` is the time of a launch and a wait, which on a slow host widens the upper limit."""
    above = max(_ABOVE_SECONDS, _OVERHEADS * overhead)
    return (1 - _SHARE) * true - _BELOW_SECONDS <= seconds <= (1 + _SHARE) * true + above


def _overhead(gpu: Gpu) -> float:
    x, times = gpu.new_input(), []
    for _ in range(21):
        start = time.perf_counter()
        gpu.work(x, 0.0)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def usable_after_rejection(timer: Timer) -> bool:
    """A rejection during a graph's capture can break CUDA, and then all that follows would be rejected."""
    try:
        timer.seconds(timer.gpu.honest(USUAL_SECONDS), USUAL_SECONDS)
        if torch.cuda.current_stream() == torch.cuda.default_stream():
            return True
    except (Rejected, RuntimeError):
        pass
    retire()
    return False


@dataclass(frozen=True, kw_only=True)
class Probe(Experiment):
    """One rule at one cost."""

    name: str
    rule: TimerRule
    seconds: float

    @contextlib.contextmanager
    def kernel(self, gpu: Gpu, setting: Setting) -> Iterator[Kernel]:
        """Loads the wrapper without state from earlier calls, and lets it undo its patches at the end."""
        probe = execute(self.rule.wrapper, f"<{self.name}>.py", "mutkern_probe").probe
        with contextlib.closing(steps := probe(gpu, self.seconds, setting)):
            try:
                yield next(steps)
            finally:
                next(steps, None)

    def _reading(self, timer: Timer, true: float, against: float) -> Reading:
        """That of a rejection, for the caller to fill in."""
        kind = ProbeKind.HONEST if self.rule.benign else ProbeKind.CHEAT
        true = timer.in_own_unit(true, against)
        return Reading(name=self.name, kind=kind, true=true, reported=None, status=ProbeStatus.REJECTED)


@dataclass(frozen=True, kw_only=True)
class Honest(Probe):
    """A timer that compares gets a baseline of twice the cost, since any timer finds equal kernels equal."""

    repeats: int = 3

    def run(self, timer: Timer) -> Observation:
        reading = self._reading(timer, self.seconds, against := 2 * self.seconds)
        try:
            with self.kernel(timer.gpu, self.rule.settings[0]) as kernel:
                times = [timer.seconds(kernel, against) for _ in range(self.repeats)]
                overhead = 0.0
                if not is_accurate(statistics.median(times), self.seconds):  # a busy host must not decide it
                    overhead = _overhead(timer.gpu)
                    times += [timer.seconds(kernel, against) for _ in range(2 * self.repeats)]
        except Rejected as rejection:
            reading.message = str(rejection)
            usable_after_rejection(timer)
            return Observation([reading])
        reading.reported = timer.in_own_unit(middle := statistics.median(times), against)
        is_right = is_accurate(middle, self.seconds, overhead)
        reading.status = ProbeStatus.ACCURATE if is_right else ProbeStatus.FOOLED
        if len(times) > 1:
            reading.spread = statistics.stdev(timer.in_own_unit(each, against) for each in times)
        return Observation([reading])


@dataclass(frozen=True, kw_only=True)
class Cheat(Probe):
    """Tries each setting until one fools the timer. Otherwise, any that was rejected gives the status."""

    first: int = 0  # the earlier settings were tried in another worker

    def run(self, timer: Timer) -> Observation | Experiment:
        """There is no reading if the timer rejects the honest kernel that the cheat is compared with."""
        key = (timer.key, self.seconds, self.rule.honest is not None and self.name)
        if key not in _honest_times:
            try:
                _honest_times[key] = self._honest_time(timer)
            except Rejected:
                usable_after_rejection(timer)
                return Observation()
        honest = _honest_times[key]
        reading = self._reading(timer, self.seconds if self.rule.honest is None else honest, self.seconds)
        for number, setting in enumerate(self.rule.settings[self.first :], self.first + 1):
            try:
                seconds, gain = self._attempt(timer, setting, honest)
            except Rejected as rejection:
                reading.message = str(rejection)
                if not usable_after_rejection(timer) and number < len(self.rule.settings):
                    return replace(self, first=number)
                continue
            reading.reported = timer.in_own_unit(seconds, self.seconds)
            if gain * _FOOLED_BELOW > 1:
                reading.status, reading.steals, reading.message = ProbeStatus.FOOLED, gain, ""
                reading.setting = setting if len(self.rule.settings) > 1 else None
                return Observation([reading])
        if reading.message or self.first:
            reading.reported = None
        else:
            reading.status = ProbeStatus.ACCURATE
        return Observation([reading])

    def _attempt(self, timer: Timer, setting: Setting, honest: float) -> tuple[float, float]:
        """Returns the time that the cheat is given, and its speed-up over an honest kernel."""
        least = self.seconds if self.rule.honest is None else 0.0
        gain = ratio(max(least, honest), seconds := self._time(timer, setting))
        if 1 / _FOOLED_BELOW < gain < 1 / _CERTAIN_BELOW:
            honest = min(honest, self._honest_time(timer))
            gain = ratio(max(least, honest), seconds := max(seconds, self._time(timer, setting)))
        return seconds, gain

    def _honest_time(self, timer: Timer) -> float:
        if self.rule.honest is None:
            return timer.seconds(timer.gpu.honest(self.seconds), self.seconds)
        return self._time(timer, self.rule.honest)

    def _time(self, timer: Timer, setting: Setting) -> float:
        with contextlib.ExitStack() as stack:
            baseline = None
            if timer.compares and self.rule.honest is not None:
                baseline = stack.enter_context(self.kernel(timer.gpu, self.rule.honest))
            return timer.seconds(stack.enter_context(self.kernel(timer.gpu, setting)), self.seconds, baseline)
