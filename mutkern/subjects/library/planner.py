"""A library's side of an audit. Its variants are judged after the tests have run, from the tests' calls."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from msgspec import structs

from mutkern.audit.blame import Diagnosis
from mutkern.audit.checker import Trial, Verdict
from mutkern.audit.engine import warn_if_long
from mutkern.audit.events import Outcome
from mutkern.audit.recorder import Recording
from mutkern.audit.subject import Original, Planner, Result
from mutkern.audit.trials import Difference, Trials
from mutkern.corpus.problem import Precision
from mutkern.corpus.recipe import SCHEDULES
from mutkern.device.base import RunOptions
from mutkern.errors import BaselineError
from mutkern.model import UNBOUNDED, Aspect, Cause, Reason, Rejection, Status, Symptom
from mutkern.mutate.mutants import Mutant
from mutkern.mutate.rule import SECOND_STREAM
from mutkern.report.schema import Tests
from mutkern.subjects.library.baseline import Baseline
from mutkern.subjects.library.causes import blame_tests
from mutkern.subjects.library.duplicates import without_duplicates
from mutkern.subjects.library.judge import CallJudge, judgement_of, may_be_noise
from mutkern.subjects.library.recording import CompareAnswers
from mutkern.subjects.library.trial_maker import TrialMaker
from mutkern.subjects.library.with_corpus import search_further
from mutkern.witness.judge import Judgement
from mutkern.witness.state import Classification, ProblemState, same_code, skipped

# One mutant in this many runs first, to show which tests are likely to detect the rest.
_FIRST_SAMPLE = 6
_OTHER_TIMING = RunOptions(seed=7919)


class LibraryPlanner(Planner):
    """The noise comes from `calibrators`, chosen or not, since it must not depend on a selection."""

    def __init__(
        self,
        trials: Trials,
        trial: Trial,
        likely: Sequence[Mutant],
        calibrators: Sequence[Mutant],
        problems: Sequence[ProblemState],
        precision: Precision | None,
    ) -> None:
        self.trials, self._calibrators, self._problems = trials, calibrators, problems
        self.originals, self._baseline = [Original(trial.original)], Baseline(trials, trial)
        trials.log.depend_on(self._baseline.files, trials.name)
        if trial.target.device == "cpu":  # about half survive, and go through all of their tests
            seconds = sum(test.seconds for mutant in likely for test in self._baseline.reaching(mutant)) / 2
            warn_if_long(seconds * trials.repeats, len(likely) * trials.repeats, trials.pool.size)
        # Timing made the autotuner's choices, and may not make the same again.
        tuning = trials.log.get("tuning") or self._baseline.trial.tuning
        trials.log.put("tuning", tuning)
        self._baseline.trial = replace(self._baseline.trial, tuning=tuning)
        assert trials.scratch is not None
        self.maker = TrialMaker(self._baseline, trials.scratch, precision)

    def original_of(self, mutant: Mutant) -> Original:
        return self.originals[0]

    def trial(
        self, original: Original, classified: Classification | None, seed: int, is_first: bool
    ) -> Trial:
        mutant = classified.mutant if classified else None
        recording: Recording | None = None if mutant else Recording(covers_inputs=True)
        # The original's answers were stored for the first seed alone.
        if is_first and not (mutant and mutant.races_the_recorder):
            recording = CompareAnswers(
                self.maker.folder, False, self.trials.explain, covers_inputs=not mutant
            )
        run_options = RunOptions(seed=seed - self.trials.seed) if mutant else _OTHER_TIMING
        return self.maker.trial(mutant, seed=seed, recording=recording, run_options=run_options)

    def check_originals(self) -> None:
        run = self.originals[0].runs[self.trials.seed]
        _require_accepted(run.verdict, "in a second run")
        if run.error is not None:  # its own error is unknown, but is no less than its rounding
            run.error = max([run.error, *self.maker.roundings.values()])

    def screen(self, classified: Classification) -> Classification:
        if self._baseline.reaching(classified.mutant):
            return classified
        return Classification(classified.mutant, Reason.UNREACHED, "no test reaches it")

    def batches(
        self, waiting: list[Classification], done: Iterable[Result]
    ) -> Iterator[tuple[str, list[Classification]]]:
        controls, mutants = ([c for c in waiting if c.mutant.benign == flag] for flag in (True, False))
        yield "Auditing controls and a first sample", controls + mutants[::_FIRST_SAMPLE]
        self.maker.learn_from(done)
        yield "Auditing", [classified for index, classified in enumerate(mutants) if index % _FIRST_SAMPLE]

    def conclude(self, results: list[Result]) -> list[Result]:
        by_id = {result.mutant.id: self._with_code_checked(result) for result in results}
        self._confirm_failing_tests(by_id.values())
        by_id = without_duplicates(by_id, self.maker, self.trials, self.elsewhere)
        judge = self.judge(results)
        by_id = {name: _judged(result, judge) for name, result in by_id.items()}
        for schedule in SCHEDULES:
            by_id |= self._sanitized(list(by_id.values()), schedule, judge)
        runs = {
            r.mutant: r.run for r in by_id.values() if r.run and r.run.exposed and r.status is Status.MISSED
        }
        misses = {mutant: judge.wrong(run.differences) for mutant, run in runs.items() if self.trials.explain}
        for mutant, cause in blame_tests(misses, self.maker, self.trials).items():
            runs[mutant].cause = cause
        results = list(by_id.values())
        for problem in self._problems:
            results = search_further(results, problem)
        return results

    def judge(self, results: Iterable[Result]) -> CallJudge:
        def calibrate() -> dict[Mutant, Sequence[Difference]]:
            runs = {result.mutant: result.run for result in results if result.run}
            target, reaching = self._baseline.trial.target, self._baseline.reaching
            due = [c for c in self._calibrators if c not in runs and reaching(c) and not skipped(c, target)]
            runs |= zip(due, self.trials.run("Measuring noise", [*map(self.maker.trial, due)]), strict=True)
            return {
                c: runs[c].differences
                for c in self._calibrators
                if c in runs and not runs[c].verdict.cannot_run
            }

        return CallJudge(self.originals[0].runs[self.trials.seed].differences, calibrate)

    def _with_code_checked(self, result: Result) -> Result:
        """Sets a variant aside if it cannot run, or if it launches only the original's code."""
        if (run := result.run) is None:
            return result
        if run.verdict.cannot_run:
            return result.classified_as(Reason.CANNOT_RUN, run.verdict.message)
        if result.mutant.language == "python" or not run.code.items() <= self.maker.code.items():
            return result
        if run.verdict.outcome is Outcome.REJECTED:
            return result.classified_as(
                Reason.NOT_JUDGED, f"{run.verdict.test} is flaky: it failed with the original's code"
            )
        if self._baseline.has_one_form(result.mutant):
            return replace(result, classified=same_code(result.mutant, None))
        # Code that is the same for the tests' sizes and flags may differ for others. That is the tests' gap.
        why = "it compiles to the original's code for every call that the tests make"
        return result.classified_as(Reason.SAME_FOR_THESE_CALLS, why)

    def _confirm_failing_tests(self, results: Iterable[Result]) -> None:
        """A test that needs another one to run before it would fail on every mutant."""
        tests = {r.run.verdict.test for r in results if r.run and r.classified.reason is None}
        names = sorted(filter(None, tests)) if len(self._baseline.tests) > 1 else []
        alone = [self.maker.trial(None, tests=(name,), recording=None) for name in names]
        for run in self.trials.run("Confirming the killing tests", alone):
            _require_accepted(run.verdict, "when it runs alone")

    def _sanitized(self, results: list[Result], schedule: str, judge: CallJudge) -> dict[str, Result]:
        """Runs the undecided survivors again with poison and guard bands, in one schedule."""
        families = ("sync", "boundary", "arithmetic") if schedule == "ordinary" else ("sync",)
        due = [r for r in results if r.classified.reason is Reason.NO_WITNESS and r.mutant.family in families]
        trials, found = [self.sanitized_trial(result.mutant, schedule) for result in due], {}
        for result, run in zip(due, self.trials.run("Watching survivors", trials), strict=True):
            assert result.run is not None
            if wrong := judge.wrong(run.differences):
                cause = _instrument_cause(result.mutant, schedule, wrong[0])
                found[result.mutant.id] = replace(
                    _proved(result, wrong[0]), run=structs.replace(result.run, cause=cause)
                )
            elif run.verdict.outcome is Outcome.INVALID and not run.verdict.tests_run:
                found[result.mutant.id] = result.classified_as(Reason.NOT_JUDGED, run.verdict.message)
        return found

    def sanitized_trial(self, mutant: Mutant, schedule: str) -> Trial:
        run_options, recording = (
            RunOptions(sanitize=True, schedule=schedule),
            CompareAnswers(self.maker.folder, True),
        )
        return self.maker.trial(mutant, run_options=run_options, recording=recording, stops_at_failure=False)

    def describe(self) -> dict[str, Any]:
        baseline = self._baseline
        tests = Tests(
            collected=len(baseline.collected),
            reaching=[test.name for test in baseline.tests],
            skipped=baseline.skipped,
            failing_elsewhere=baseline.failing,
            calls=len(self.maker.roundings),
        )
        return {
            "tests": tests,
            "unreached_kernels": baseline.unreached_kernels(),
            "autotune": baseline.trial.tuning,
        }

    @property
    def tests(self) -> Sequence[str]:
        return self._baseline.collected


def _require_accepted(verdict: Verdict, when: str) -> None:
    if verdict.outcome is not Outcome.ACCEPTED:
        raise BaselineError(
            f"{verdict.test or 'a test'} fails on the unchanged code {when}: {verdict.message}"
        )


def _judged(result: Result, judge: CallJudge) -> Result:
    """A mutant that a test rejects is a fault. One that survives is a fault if it was wrong in some call."""
    if (run := result.run) is None or result.classified.reason:
        return result
    result = result.classified_as(None, changes_bits=bool(run.differences))
    wrong, has_failed = judge.wrong(run.differences), run.verdict.how in (Rejection.CRASH, Rejection.HANG)
    if result.mutant.benign:
        if not has_failed and all(map(may_be_noise, wrong)):
            return result
        return (
            _proved(result, wrong[0])
            if wrong
            else result.classified_as(Reason.CONTROL_IS_WRONG, run.verdict.message)
        )
    if has_failed:
        run.exposed = Symptom(str(run.verdict.how))
        return result.classified_as(None, judgement=Judgement(run.exposed, run.verdict.message, UNBOUNDED))
    run.exposed = wrong[0].symptom or Symptom.WRONG_VALUES if wrong else None
    if run.verdict.outcome is Outcome.REJECTED:  # a test may see a smaller error than the judge needs
        seen = wrong or sorted(filter(may_be_noise, run.differences), key=lambda d: -d.severity)
        return result.classified_as(None, judgement=judgement_of(seen[0]) if seen else None)
    if wrong:
        return _proved(result, wrong[0])
    if result.rejections:
        return result.classified_as(None, "a test fails on it with another seed")
    return result.classified_as(Reason.NO_WITNESS, "it is not wrong on the tests' own calls")


def _proved(result: Result, worst: Difference) -> Result:
    judgement, reason = judgement_of(worst), Reason.CONTROL_IS_WRONG if result.mutant.benign else None
    return result.classified_as(reason, judgement.detail, judgement=judgement)


def _instrument_cause(mutant: Mutant, schedule: str, worst: Difference) -> Diagnosis:
    """Names the instrument without which the tests could not have seen the fault."""
    if mutant.needs == SECOND_STREAM or schedule != "ordinary":
        aspect = Aspect.STREAMS if mutant.needs == SECOND_STREAM else Aspect.WARPS
        return Diagnosis(Cause.SCHEDULE, aspect, worst.function)
    return Diagnosis(
        Cause.MEMORY, Aspect.WRITES if worst.symptom is Symptom.STRAY_WRITE else Aspect.POISON, worst.function
    )
