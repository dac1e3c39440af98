"""What a trial asks of a timer, and what comes back."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec import Struct, field

from mutkern.model import TimerRemedy
from mutkern.report.schema import Conditions, Reading

if TYPE_CHECKING:
    from mutkern.timing.timer import Timer

USUAL_SECONDS = 200e-6  # the cost of the original, at which bias, spread and resolution are measured


class Observation(Struct, omit_defaults=True):
    readings: list[Reading] = []
    conditions: Conditions = field(default_factory=Conditions)


@dataclass(frozen=True, kw_only=True)
class Experiment(abc.ABC):
    """Some calls of a timer. Its `repr` is part of a trial's key in the resume log."""

    remedy: TimerRemedy | None = None

    @abc.abstractmethod
    def run(self, timer: Timer) -> Observation | Experiment:
        """Runs in a worker. If that has become unusable, it returns what is left for a new one to do."""
