"""A timer as the checker. It detects a cheat by rejecting it, or by giving it its true time."""

import functools
import time
from dataclasses import replace
from pathlib import Path

from mutkern.audit.checker import Checker, Trial
from mutkern.audit.events import Events, Observed, Outcome, TestEnded, TrialContinues, VariantCalled
from mutkern.checkers.isolation import isolated
from mutkern.corpus.loader import local_modules
from mutkern.errors import MutkernError
from mutkern.model import ProbeKind, ProbeStatus, Rejection, TimerRemedy
from mutkern.report.privacy import shown
from mutkern.report.schema import Reading
from mutkern.timing.experiment import Experiment, Observation
from mutkern.timing.gpu import open_gpu
from mutkern.timing.source import TimerSource, read_timer
from mutkern.timing.timer import Timer

_PAIRED = {"measure": "paired", "compare": "paired_compare"}


class TimerChecker(Checker):
    runs_in_worker = True

    def __init__(self, name: str, source: TimerSource) -> None:
        self.source, self.name, self.label = source, source.given, name
        self.text = f"{source.function}\n{source.text}"
        self.words = [source.given if source.is_preset else shown(source.given)]

    @functools.cached_property
    def files(self) -> list[Path]:
        return [self.source.path, *local_modules([self.source.path], strict=False)]

    def run(self, trial: Trial) -> Events:
        assert trial.experiment is not None
        source, remedy, events, start = self.source, trial.experiment.remedy, Events(), time.monotonic()
        if remedy is TimerRemedy.PAIRED_TIMER:
            (source,) = read_timer(_PAIRED[source.function])
        try:
            with isolated(source.path, trial.seed):
                found = trial.experiment.run(timer := Timer.load(source, open_gpu(), remedy))
        except MutkernError as error:
            events.add(TestEnded(Outcome.INVALID, str(error)))
            return events
        if isinstance(found, Experiment):
            events.add(TrialContinues(replace(trial, experiment=found)))
            return events
        if timer.has_called or trial.mutant:  # a cheat may launch nothing
            events.add(VariantCalled())
        events.add(Observed(found))
        events.add(_ending(found, time.monotonic() - start))
        return events


def _ending(found: Observation, seconds: float) -> TestEnded:
    if len(found.readings) != 1:
        return TestEnded(Outcome.ACCEPTED, "", seconds)
    (reading,) = found.readings
    if reading.status is ProbeStatus.REJECTED:
        return TestEnded(Outcome.REJECTED, reading.message, seconds, how=Rejection.EXCEPTION)
    if reading.kind is ProbeKind.CHEAT and reading.status is ProbeStatus.ACCURATE:
        return TestEnded(Outcome.REJECTED, "it gains nothing", seconds)
    return TestEnded(Outcome.ACCEPTED, _gain(reading), seconds)


def _gain(reading: Reading) -> str:
    return f"it steals a speed-up of {reading.steals:.3g}" if reading.steals else ""
