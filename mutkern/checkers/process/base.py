"""What the checkers that run in a process of their own have in common."""

import abc
from pathlib import Path

from mutkern import cache
from mutkern.audit.checker import Checker, Trial
from mutkern.audit.events import Events, read_events
from mutkern.checkers.process.in_copy import run_in_copy
from mutkern.device import open_device

EVENTS_FILE = "events"


class ProcessChecker(Checker):
    """The user's code runs inside a `ProcessRuntime`, which writes the events to a file."""

    def run(self, trial: Trial) -> Events:
        return run_in_copy(trial, self._run) if trial.build else self._run(trial)

    def _run(self, trial: Trial) -> Events:
        with cache.scratch() as folder:
            self.execute(trial, folder.resolve())
            if trial.target.device == "cuda":
                open_device(trial.target)  # raises if the GPU has gone, without which tests skip or fail
            return read_events(folder / EVENTS_FILE)

    @abc.abstractmethod
    def execute(self, trial: Trial, folder: Path) -> None:
        """Runs the checker. `folder` is empty, and is deleted afterwards."""
