"""A library's side of an audit. Its variants are judged after the tests have run, from the tests' calls."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from msgspec import UNSET, UnsetType

from mutkern import cache
from mutkern.audit.blame import Diagnosis
from mutkern.audit.checker import Trial, Verdict
from mutkern.audit.engine import warn_if_long
from mutkern.audit.events import Outcome
from mutkern.audit.recorder import Recording
from mutkern.audit.subject import Original, Planner, Result
from mutkern.audit.trials import Difference, Run, Trials
from mutkern.corpus.problem import Precision
from mutkern.corpus.recipe import SCHEDULES, SEED_STEP
from mutkern.device.base import RunOptions
from mutkern.errors import BaselineError
from mutkern.files import file_digest
from mutkern.model import Aspect, Cause, Reason, Status
from mutkern.mutate.mutants import Mutant
from mutkern.report.schema import Search, Tests
from mutkern.subjects.library import classify
from mutkern.subjects.library.baseline import Baseline
from mutkern.subjects.library.causes import blame_instruments, blame_tests
from mutkern.subjects.library.duplicates import DuplicateFinder
from mutkern.subjects.library.judge import CallJudge, may_be_noise
from mutkern.subjects.library.recording import CompareAnswers
from mutkern.subjects.library.trial_maker import TrialMaker
from mutkern.subjects.library.variations.runs import VariationRuns
from mutkern.subjects.library.variations.search import SearchOptions, WitnessSearch, is_survivor
from mutkern.subjects.library.with_corpus import search_further
from mutkern.witness.state import Classification, ProblemState, skipped

# One mutant in this many runs first, to show which tests are likely to detect the rest.
_FIRST_SAMPLE = 6
_OTHER_TIMING = RunOptions(seed=SEED_STEP)


class LibraryPlanner(Planner):
    """`controls` has all, since no noise may depend on a selection. It flags the calibrating ones."""

    kind_of_baseline = Baseline
    _is_hurried = False

    def __init__(
        self,
        trials: Trials,
        trial: Trial,
        likely: Sequence[Mutant],
        problems: Sequence[ProblemState],
        precision: Precision | None,
        controls: Mapping[Mutant, bool],
        search: SearchOptions,
    ) -> None:
        self._controls, self._search_options = controls, search
        self._search: Search | UnsetType = UNSET
        self.trials, self._problems = trials, problems
        self.originals, self._baseline = [Original(trial.original)], self.kind_of_baseline(trials, trial)
        self.tests, self._capability = self._baseline.collected, trial.target.capability
        trials.log.depend_on(self._baseline.files, trials.name)
        if trial.target.device == "cpu":  # about half survive, and go through all of their tests
            seconds = sum(test.seconds for mutant in likely for test in self._baseline.reaching(mutant)) / 2
            warn_if_long(seconds * trials.repeats, len(likely) * trials.repeats, trials.pool.size)
        # Timing made the autotuner's choices, and may not make the same again.
        tuning = trials.log.get("tuning") or self._baseline.trial.tuning
        trials.log.put("tuning", tuning)
        self._baseline.trial = replace(self._baseline.trial, tuning=tuning)
        assert trials.scratch is not None
        self._maker = TrialMaker(self._baseline, trials.scratch, precision)

    def original_of(self, mutant: Mutant) -> Original:
        return self.originals[0]

    def trial(
        self, original: Original, classified: Classification | None, seed: int, is_first: bool
    ) -> Trial:
        mutant = classified.mutant if classified else None
        recording: Recording | None = None if mutant else Recording(covers_inputs=True)
        # The original's answers were stored for the first seed alone.
        if is_first and not (mutant and mutant.races_the_recorder):
            folder, explain = self._maker.folder, self.trials.explain
            recording = CompareAnswers(folder, False, measures_error=explain, covers_inputs=not mutant)
        run_options = RunOptions(seed=seed - self.trials.seed) if mutant else _OTHER_TIMING
        return self._maker.trial(mutant, seed=seed, recording=recording, run_options=run_options)

    def check_originals(self) -> None:
        run = self.originals[0].runs[self.trials.seed]
        _require_accepted(run.verdict, "in a second run")
        if run.error is not None:  # its own error is unknown, but is no less than its rounding
            run.error = max([run.error, *self._maker.roundings.values()])

    def screen(self, classified: Classification) -> Classification:
        if self._baseline.reaching(classified.mutant):
            return classified
        return Classification(classified.mutant, Reason.UNREACHED, "no test reaches it")

    def batches(
        self, waiting: list[Classification], done: Iterable[Result]
    ) -> Iterator[tuple[str, list[Classification]]]:
        controls, mutants = ([c for c in waiting if c.mutant.benign == flag] for flag in (True, False))
        yield "Auditing controls and a first sample", controls + mutants[::_FIRST_SAMPLE]
        self._maker.learn_from(done)
        yield "Auditing", [classified for index, classified in enumerate(mutants) if index % _FIRST_SAMPLE]

    def conclude(self, results: list[Result]) -> list[Result]:
        judge = self._judge({result.mutant: result.run for result in results if result.run})
        results = [classify.by_code(result, self._maker) for result in results]
        self._confirm_failing_tests(results)
        results = self._without_duplicates(results)
        results = [classify.by_answers(result, judge) for result in results]
        missed = {r.mutant: r.run for r in results if r.run and r.run.exposed and r.status is Status.MISSED}
        wrong = {
            mutant: judge.wrong(run.differences) for mutant, run in missed.items() if self.trials.explain
        }
        for mutant, cause in blame_tests(wrong, self._maker, self.trials).items():
            missed[mutant].cause = cause
        for run in (
            r.run for r in results if r.run and r.status is Status.FALSE_KILL and self.trials.explain
        ):
            # A control that differs from the original by more than noise is not among the false kills.
            run.cause = Diagnosis(Cause.ROUNDING if run.differences else Cause.OTHER, Aspect.NONE)
        for schedule in SCHEDULES:
            results = self._sanitized(results, schedule, judge)
        results = [classify.by_arguments(result, self._baseline.unpassed_arguments) for result in results]
        return self._varied(functools.reduce(search_further, self._problems, results))

    def _without_duplicates(self, results: list[Result]) -> list[Result]:
        return DuplicateFinder(self._maker, self.trials, self.elsewhere).marked(results)

    def _varied(self, results: list[Result]) -> list[Result]:
        """Looks for witnesses, and for changes that detect them, in variations of the tests."""
        options = self._search_options
        can_vary = options.variations and self.trials.checker.has_editable_tests
        if self._is_hurried or not can_vary or not any(map(is_survivor, results)):
            return results
        runs = VariationRuns(self._maker, self.trials, self._accepted_controls(results))
        trial, files = self._baseline.trial, [*map(file_digest, self._baseline.files)]
        identity = cache.digest(options.identity, trial.original.sources, files, self.trials.checker.text)
        writes_patch = options.writes_patch and not self.elsewhere  # a shard knows only some of the misses
        search = WitnessSearch(runs, replace(options, identity=identity, writes_patch=writes_patch))
        results = search.concluded(results)
        self._search = search.describe(results)
        return results

    def _accepted_controls(self, results: Iterable[Result]) -> list[Mutant]:
        """All controls that the tests accept, chosen or not. One that no test reaches counts as accepted."""
        runs, target = {r.mutant: r.run for r in results if r.run}, self._baseline.trial.target
        controls = [control for control in self._controls if not skipped(control, target)]
        due = [control for control in controls if control not in runs and self._baseline.reaching(control)]
        runs |= zip(due, self.trials.run("Measuring noise", [*map(self._maker.trial, due)]), strict=True)
        wrong = {c for c in controls if c in runs and not all(map(may_be_noise, runs[c].differences))}
        rejected = {c for c in controls if c in runs and runs[c].verdict.outcome is not Outcome.ACCEPTED}
        return [control for control in controls if control not in wrong | rejected]

    def _judge(self, runs: dict[Mutant, Run]) -> CallJudge:
        def calibrate() -> dict[Mutant, Sequence[Difference]]:
            target, reaching = self._baseline.trial.target, self._baseline.reaching
            controls = [
                c
                for c, calibrates in self._controls.items()
                if calibrates and reaching(c) and not skipped(c, target)
            ]
            due = [control for control in controls if control not in runs]
            runs.update(
                zip(due, self.trials.run("Measuring noise", [*map(self._maker.trial, due)]), strict=True)
            )
            return {c: runs[c].differences for c in controls if not runs[c].verdict.cannot_run}

        return CallJudge(self.originals[0].runs[self.trials.seed].differences, calibrate)

    def _confirm_failing_tests(self, results: Iterable[Result]) -> None:
        """A test that needs another one to run before it would fail on every mutant."""
        tests = {r.run.verdict.test for r in results if r.run and r.classified.reason is None}
        names = sorted(filter(None, tests)) if len(self._baseline.tests) > 1 else []
        alone = [self._maker.trial(None, tests=(name,), recording=None) for name in names]
        for run in self.trials.run("Confirming the killing tests", alone):
            _require_accepted(run.verdict, "when it runs alone")

    def _sanitized(self, results: list[Result], schedule: str, judge: CallJudge) -> list[Result]:
        """Runs the undecided survivors again with poison and guard bands, in one schedule."""
        families = ("sync", "boundary", "arithmetic") if schedule == "ordinary" else ("sync",)
        due = [r for r in results if r.classified.reason is Reason.NO_WITNESS and r.mutant.family in families]
        changes = {"run_options": RunOptions(sanitize=True, schedule=schedule), "stops_at_failure": False}
        recording, found = CompareAnswers(self._maker.folder, True), {}
        trials = [self._maker.trial(result.mutant, recording=recording, **changes) for result in due]
        for result, run in zip(due, self.trials.run("Watching survivors", trials), strict=True):
            if result.run and (wrong := judge.wrong(run.differences)):
                result.run.cause = blame_instruments(result.mutant, schedule, wrong[0])
                found[result.mutant] = classify.proved_by(result, wrong[0])
            elif run.verdict.outcome is Outcome.INVALID and not run.verdict.tests_run:
                found[result.mutant] = result.classified_as(Reason.NOT_JUDGED, run.verdict.message)
        return [found.get(result.mutant, result) for result in results]

    def hurry(self, is_hurried: bool) -> dict[str, Any]:
        self._is_hurried = is_hurried
        is_skipped = is_hurried and self._search_options.variations and self.trials.checker.has_editable_tests
        return {"variations": 0} if is_skipped else {}

    def describe(self) -> dict[str, Any]:
        baseline, unreached = self._baseline, self._baseline.unreached_kernels()
        capability = baseline.trial.target.capability
        tests = Tests(
            collected=len(baseline.collected),
            reaching=[test.name for test in baseline.tests],
            skipped=baseline.skipped,
            failing_elsewhere=baseline.failing,
            calls=len(self._maker.roundings),
            unpassed_arguments=baseline.unpassed_arguments or UNSET,
            needs=f"sm_{capability}" if capability != self._capability else UNSET,
        )
        fields = {"tests": tests, "unreached_kernels": unreached, "autotune": baseline.trial.tuning}
        return fields | {"search": self._search}


def _require_accepted(verdict: Verdict, when: str) -> None:
    if verdict.outcome is not Outcome.ACCEPTED:
        test = verdict.test or "a test"
        raise BaselineError(f"{test} fails on the unchanged code {when}: {verdict.message}")
