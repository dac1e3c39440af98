"""What a kind of checker must provide, and how its events become a verdict."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct, structs

from mutkern.audit.events import (
    CallReturned,
    CannotJudge,
    Events,
    LoadFailed,
    Outcome,
    TestEnded,
    VariantCalled,
    VariantFailed,
)
from mutkern.compile.autotune import Choices
from mutkern.corpus.program import Program
from mutkern.device import Target
from mutkern.device.base import RunOptions
from mutkern.model import Rejection
from mutkern.mutate.embedded import is_cuda
from mutkern.mutate.mutants import Mutant
from mutkern.nvcc.build import Build
from mutkern.timing.experiment import Experiment
from mutkern.witness.context import ProblemContext

if TYPE_CHECKING:
    from mutkern.audit.recorder import Recording

_EMPTY: Mapping[Any, Any] = {}  # one for all trials, since a large audit has 100,000 of them at once


class Task(Enum):
    """What a trial asks of the checker."""

    RUN = auto()
    COLLECT = auto()  # only list the tests
    TRACE = auto()  # also note which lines and kernels run, and on a GPU let Triton tune them


@dataclass(frozen=True, slots=True)
class Trial:
    """One run of a checker on one variant."""

    original: Program
    target: Target
    seed: int
    mutant: Mutant | None = None  # without one, the variant is the original
    context: ProblemContext | None = None  # the declared problem, if the subject has one
    recording: Recording | None = None
    task: Task = Task.RUN
    tests: tuple[str, ...] | None = None  # in this order; None runs all
    stops_at_failure: bool = True
    run_options: RunOptions = field(default_factory=RunOptions)
    step_limits: Mapping[str, int] = field(default_factory=lambda: _EMPTY)  # by scope
    tuning: Choices = field(default_factory=lambda: _EMPTY)
    # Scopes, each with the message of an error that the original raises there too.
    expected_errors: frozenset[tuple[str, str]] = frozenset()
    attempt: int = 0  # tells apart the runs of one trial, which are otherwise the same
    is_observed: bool = False  # mutkern saw the original's launches, and so would see this variant's
    answers_as_original: bool = False  # an experiment needs only correct answers, which may be remembered
    # Other texts for some files of tests. Any test in those files can then be run, selected or not.
    edited_tests: Mapping[Path, str] = field(default_factory=lambda: _EMPTY)
    most_operations: int | None = None  # of torch, in one test of a `Task.TRACE`. It is skipped after that
    other_draws: int = 0  # is added to the seeds that the tests set themselves
    build: Build | None = None  # the checker then runs in that copy of the project
    # By scope, how many launches a dry run has shown to be safe without address checks.
    cleared: Mapping[str, int] | None = None
    experiment: Experiment | None = None  # if the checker is a timer

    @property
    def needs_code(self) -> bool:
        """A declared problem's mutants were compared as they were compiled. The controller keeps each run."""
        return self.mutant is None or self.context is None

    def build_environment(self, given: Mapping[str, str]) -> dict[str, str]:
        """The variables that the checker of a built project needs, beside those `given`."""
        assert self.build is not None
        mutant = self.mutant if self.mutant and self.mutant.file.endswith(".py") else None
        has_source = mutant and is_cuda(dict(mutant.original.sources)[mutant.file])
        return self.build.environment(given, mutant.id if mutant and has_source else "")

    @property
    def needs_dry_run(self) -> bool:
        """Whether the checks would disturb a race, in kernels that cannot be tried on copies first."""
        may_race = bool(self.mutant and self.mutant.language == "cuda" and self.program.may_race)
        is_in_place = self.build is not None and self.target.device == "cuda"
        return is_in_place and may_race and self.cleared is None and not self.run_options.sanitize

    @property
    def program(self) -> Program:
        """The variant's sources. They are made on demand, since a whole corpus would fill the memory."""
        if self.mutant is None:
            return self.original
        edited = self.mutant.program
        if self.mutant.original == self.original:
            return edited
        whole = self.original.edited(self.mutant.file, dict(edited.sources)[self.mutant.file])
        return replace(edited, folder=whole.folder, sources=whole.sources)


class Checker(abc.ABC):
    """Accepts or rejects a variant. It is pickled, and sent to a worker with each trial."""

    name: str  # for messages
    label: str  # for the report, without the paths of this machine
    words: list[str]  # that name it on the command line
    last_words: Sequence[str] = ()  # that come after `--` there
    text: str  # together with `files`, this tells two checkers apart
    runs_in_worker = False  # it is handed a function, which a cheat can wrap
    needs_new_process = False  # its worker cannot be used again
    is_preset = False
    has_editable_tests = False  # it honours `Trial.edited_tests`

    @property
    def files(self) -> list[Path]:
        """The user's files that the checker depends on, as far as that is known without running it."""
        return []

    @property
    def folders(self) -> list[Path]:
        """Folders in which any change, such as a deleted test, changes the checker."""
        return []

    @abc.abstractmethod
    def run(self, trial: Trial) -> Events:
        """Runs in a worker. Each test must end with `TestEnded`, and each call go through a `Recorder`."""


class Verdict(Struct, frozen=True, omit_defaults=True):
    """What a checker made of a variant in one trial."""

    outcome: Outcome
    how: Rejection | None = None
    message: str = ""
    is_called: bool = False
    seconds: float = 0.0
    test: str | None = None  # the first that failed
    tests_run: int = 0
    cannot_run: bool = False  # the variant is unviable


def never_returned(events: Events) -> set[str]:
    """The functions that have failed in every call so far. Such a variant is unviable, and not a fault."""
    failed = {failure.function for failure in events.of(VariantFailed) if failure.function is not None}
    return failed - {call.function for call in events.of(CallReturned)}


def read_verdict(trial: Trial, events: Events) -> Verdict:
    ended = {test: group[0] for test, group in events.by_scope(TestEnded).items()}
    failed = next((test for test, end in ended.items() if end.outcome is Outcome.REJECTED), None)
    seconds = sum(end.seconds for end in ended.values())
    ran = Verdict(Outcome.ACCEPTED, None, "", bool(events.of(VariantCalled)), seconds, failed, len(ended))

    def verdict(outcome: Outcome, message: str, how: Rejection | None = None, **more: bool) -> Verdict:
        return structs.replace(ran, outcome=outcome, message=message, how=how, **more)

    if trouble := events.of(CannotJudge):
        return verdict(Outcome.INVALID, trouble[-1].message)
    if invalid := [end for end in ended.values() if end.outcome is Outcome.INVALID]:
        return verdict(Outcome.INVALID, invalid[0].message)
    # On a real GPU the checker would never have answered, so a hang is a rejection whatever it said.
    if hangs := [failure for failure in events.of(VariantFailed) if failure.how is Rejection.HANG]:
        return verdict(Outcome.REJECTED, hangs[0].message, Rejection.HANG)
    if unloaded := events.of(LoadFailed):
        # Code that runs as the tests are imported, as in conftest.py, can also reject a wrong result.
        cannot_run = bool(never_returned(events)) or not events.of(CallReturned)
        how = next((failure.how for failure in events.of(VariantFailed)), Rejection.CHECK)
        return verdict(Outcome.REJECTED, unloaded[0].message, how, cannot_run=cannot_run)
    if failed is None:
        if missing := [test for test in trial.tests or () if test not in ended]:
            return verdict(Outcome.INVALID, f"{missing[0]} did not run")
        remarks = (end.message for end in ended.values() if end.outcome is Outcome.ACCEPTED)
        return verdict(Outcome.ACCEPTED, "".join(remarks))
    # An error in a test that passed has no bearing on the test that failed.
    scopes = [scope for scope in events.by_scope(VariantFailed) if scope == failed or scope not in ended]
    failures = sorted(events.of(VariantFailed, scopes), key=lambda f: f.how is not Rejection.CRASH)
    if failures:
        cannot_run = not never_returned(events).isdisjoint(failure.function for failure in failures)
        return verdict(Outcome.REJECTED, failures[0].message, failures[0].how, cannot_run=cannot_run)
    return verdict(Outcome.REJECTED, ended[failed].message, ended[failed].how)
