"""Runs trials on the workers, and keeps their results in the resume log."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from mutkern import cache
from mutkern.audit.blame import Diagnosis
from mutkern.audit.checker import Checker, Trial, Verdict, read_verdict
from mutkern.audit.coverage import Coverage, InputsSeen
from mutkern.audit.events import (
    CannotJudge,
    Compared,
    Events,
    FileUsed,
    KernelEnded,
    KernelLaunched,
    Observed,
    Outcome,
    TestEnded,
    TrialContinues,
    VariantFailed,
)
from mutkern.audit.resume_log import ResumeLog
from mutkern.corpus.program import Program
from mutkern.device.base import TooLarge
from mutkern.errors import IncompleteError
from mutkern.model import UNBOUNDED, Rejection, Symptom
from mutkern.timing.experiment import Observation
from mutkern.witness.measure import Errors
from mutkern.workers.pool import Failure, Pool, Step


class Difference(msgspec.Struct, frozen=True):
    """How one output of one call differs from the original's, for a subject that has no other reference."""

    test: str
    call: str
    function: str
    output: str
    dtype: str = ""
    symptom: Symptom | None = None  # set if it is wrong whatever the noise
    errors: Errors = ()
    floors: Errors = ()  # the least noise
    worst: tuple[tuple[int, ...], float, float] | None = None  # an index, expected value and actual value
    near_low_precision: bool = False  # its call used such tensors, so a rounding may have gone unnoticed

    @property
    def severity(self) -> float:
        return UNBOUNDED if self.symptom else min(max(self.errors), UNBOUNDED)


class CaseRun(msgspec.Struct, frozen=True, array_like=True):
    """How one edited test ended."""

    outcome: Outcome
    message: str
    how: Rejection | None  # if the variant crashed, hung or raised
    comparisons: tuple[Compared, ...]
    line: int


class Run(msgspec.Struct, omit_defaults=True):
    """All that is kept of one trial."""

    verdict: Verdict
    cause: Diagnosis | None = None
    # The least t at which allclose(rtol=t, atol=t) with the reference passes on every recorded output.
    error: float | None = None
    exposed: Symptom | None = None  # how a fault was wrong on the checker's own inputs
    differences: tuple[Difference, ...] = ()
    coverage: dict[str, Coverage] = {}  # by function
    code: dict[str, str] = {}  # for each launch, a fingerprint of its PTX
    steps: int = 0  # the most that a warp took
    files: tuple[str, ...] = ()
    cases: dict[str, CaseRun] = {}  # only if the tests were edited
    observation: Observation | None = None  # only of a timer


@dataclass
class OriginalTooLarge(Exception):
    """The checker gave an original an input that is beyond the simulator's limits."""

    program: Program
    cause: TooLarge


@dataclass
class Trials:
    """Runs the trials of one checker, with the settings of its audit."""

    pool: Pool
    checker: Checker
    seed: int = 0
    repeats: int = 1
    timeout: float | None = None  # as the user gave it
    scratch: Path | None = None  # an empty folder for recordings
    explain: bool = False
    log: ResumeLog = field(default_factory=ResumeLog)
    name: str = ""  # among the checkers that share the log
    default_timeout: float | None = None

    def run(self, stage: str, trials: Sequence[Trial]) -> list[Run]:
        runs = dict(self.stream(stage, trials))
        return [runs[index] for index in range(len(trials))]

    def stream(self, stage: str, trials: Sequence[Trial]) -> Iterator[tuple[int, Run]]:
        """Yields each trial's index and run. A run without a verdict is not logged, so it is tried again."""
        missing = []
        for index, trial in enumerate(trials):
            # With --incremental the originals run again, which shows whether the checker uses new files.
            kept = self.log.get(key := self.key_of(trial), bool(trial.mutant or trial.edited_tests))
            if kept is None and trial.mutant and not trial.attempt and self.checker.runs_in_worker:
                kept = self.log.migrate(f"{self.name} {trial.mutant.id} {trial.seed}", key)
            if kept is None:
                missing.append((index, key, trial))
            else:
                yield index, msgspec.convert(kept, Run)
        stage += f" for {self.name}" if self.name else ""
        timeout, is_disposable = self.timeout or self.default_timeout, self.checker.needs_new_process
        jobs = [(trial.context, self.checker, trial, timeout) for *_, trial in missing]
        for number, run in self.pool.stream(stage, _run_job, jobs, timeout, disposable=is_disposable):
            index, key, trial = missing[number]
            if isinstance(run, Failure):
                run = Run(Verdict(Outcome.INVALID, message=run.reason, is_called=True))
            elif isinstance(run, TooLarge):
                raise OriginalTooLarge(trial.original, run)
            elif run.verdict.outcome is not Outcome.INVALID and run.verdict.is_called:
                self.log.depend_on(map(Path, run.files), None if trial.mutant else self.name)
                run.files = ()
                self.log.put(key, msgspec.to_builtins(run))
            yield index, run

    def events(self, stage: str, trials: Sequence[Trial], may_fail: bool = False) -> Events:
        """Runs trials on the original for all that happens in them. They are not logged."""
        jobs, pairs = [(trial,) for trial in trials], []
        for job, events in zip(jobs, self._map(stage, jobs), strict=True):
            if isinstance(events, Events) and events.of(CannotJudge):  # other workers may have had its memory
                (events,) = self._map(stage, [job])
            if isinstance(events, Events):
                pairs += events.pairs()
            elif not may_fail:
                raise IncompleteError(f"the tests gave no verdict on the unchanged code: {events.reason}")
        return Events(pairs)

    def _map(self, stage: str, jobs: list[tuple[Trial]]) -> list[Events | Failure]:
        return self.pool.map(stage, self.checker.run, jobs, self.timeout, self.checker.needs_new_process)

    def key_of(self, trial: Trial) -> str:
        """The name of a trial in the log. It is the same for that trial in another run of the same audit."""
        problem = trial.context.folder.name if trial.context else ""
        variant = trial.mutant.id if trial.mutant else f"{problem} {trial.original.name}"
        edit = trial.mutant and (trial.mutant.edit, trial.mutant.cheat, trial.mutant.family)
        # The order of the tests is learnt from other variants, and no verdict depends on it.
        tests = trial.tests and sorted(trial.tests)
        rest = (trial.context and trial.context.cache_key, edit, tests, trial.stops_at_failure, trial.tuning)
        edits = [sorted(trial.edited_tests.values()), trial.other_draws] if trial.edited_tests else []
        edits += [repr(trial.experiment)] if trial.experiment else []
        how = cache.digest(rest, trial.attempt, repr(trial.run_options), repr(trial.recording), *edits)[:16]
        return f"{self.name} {variant} {trial.seed} {how}"


def run_trial(checker: Checker, trial: Trial) -> tuple[Run, Events]:
    events = checker.run(trial)
    run = Run(read_verdict(trial, events), files=tuple(str(used.path) for used in events.of(FileUsed)))
    for seen in events.of(InputsSeen):
        run.coverage.setdefault(seen.function, Coverage()).merge(seen.coverage)
    run.code = launched_code(events) if trial.needs_code else {}
    run.steps = max((end.steps for end in events.of(KernelEnded)), default=0)
    run.cases = cases_of(events) if trial.edited_tests else {}
    run.observation = next((event.observation for event in events.of(Observed)), None)
    return run, events


def cases_of(events: Events) -> dict[str, CaseRun]:
    """How each test ended, unless the machine or mutkern failed in it."""
    found = {}
    for test, (ended, *_) in events.by_scope(TestEnded).items():
        if not events.of(CannotJudge, [test]):
            how = next((failure.how for failure in events.of(VariantFailed, [test])), None)
            outcome = Outcome.REJECTED if how is Rejection.HANG else ended.outcome
            found[test] = CaseRun(outcome, ended.message, how, tuple(events.of(Compared, [test])), ended.line)
    return found


def launched_code(events: Events) -> dict[str, str]:
    """Maps each launch, named by its scope and number, to a fingerprint of its PTX."""
    launches = events.by_scope(KernelLaunched)
    return {f"{scope} {launch.number}": launch.code for scope in launches for launch in launches[scope]}


def _run_job(
    topic: object, checker: Checker, trial: Trial, timeout: float | None
) -> Run | Step | Failure | TooLarge:
    """A worker's job. The pool keeps jobs with the same `topic` on few workers."""
    try:
        run, events = run_trial(checker, trial)
    except TooLarge as error:
        if trial.mutant or trial.original.is_solution:
            raise
        return error
    if events.of(CannotJudge):
        return Failure(run.verdict.message)  # the pool tries it again, alone
    if continued := events.of(TrialContinues):
        return Step(_run_job, (topic, checker, continued[0].rest, timeout), timeout)
    if trial.needs_dry_run and not events.of(VariantFailed):
        cleared = {scope: len(ends) for scope, ends in events.by_scope(KernelLaunched).items()}
        return Step(_run_job, (topic, checker, replace(trial, cleared=cleared), timeout), timeout)
    return trial.recording.analyse(checker, trial, events, run) if trial.recording else run
