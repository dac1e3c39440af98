"""Makes a library's trials. Each runs the tests that reach its mutant, the likeliest to fail first."""

import collections
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mutkern.audit.checker import Trial
from mutkern.audit.events import NO_TEST, KernelEnded
from mutkern.audit.subject import Result
from mutkern.audit.trials import launched_code
from mutkern.corpus.problem import Precision
from mutkern.device.base import RunOptions
from mutkern.device.runner import step_limit
from mutkern.mutate.mutants import Mutant
from mutkern.subjects.library.baseline import Baseline, require_passing
from mutkern.subjects.library.reach import Test
from mutkern.subjects.library.recording import AnswerStored, CompareAnswers, StoreAnswers

_SANITIZED = RunOptions(sanitize=True)


class TrialMaker:
    """Starts by recording the original's answers and work, which every later trial is measured against."""

    def __init__(self, baseline: Baseline, folder: Path, precision: Precision | None) -> None:
        self.baseline, self.folder, self.precision = baseline, folder, precision
        self._kills = collections.Counter[object]()
        # In another order than the first run, to notice tests that need one.
        names = [test.name for test in reversed(baseline.tests)]
        trial = replace(baseline.trial, recording=StoreAnswers(folder, False, precision))
        require_passing(events := baseline.run("Recording answers", trial, names), names)
        # Poison in fresh memory shows what the library leaves unwritten.
        poisoned = replace(trial, recording=StoreAnswers(folder, True, precision), run_options=_SANITIZED)
        baseline.run("Recording answers under poison", poisoned, names, may_fail=True)
        self.code, work = launched_code(events), events.by_scope(KernelEnded)
        self.roundings = {stored.key: stored.rounding for stored in events.of(AnswerStored)}
        # Steps are the same in every run, unlike seconds.
        self.costs = {scope: sum(end.cost for end in ends) for scope, ends in work.items()}
        limits = {scope: step_limit(max(end.steps for end in ends)) for scope, ends in work.items()}
        self._trial = replace(baseline.trial, step_limits=limits or {NO_TEST: step_limit(0)})

    def trial(self, mutant: Mutant | None, **changes: Any) -> Trial:
        """Makes a trial that compares the calls with the original's, unless `changes` say otherwise."""
        tests = tuple(test.name for test in (self._ordered_tests(mutant) if mutant else self.baseline.tests))
        recording = None if mutant and mutant.races_the_recorder else CompareAnswers(self.folder, False)
        return replace(replace(self._trial, mutant=mutant, tests=tests, recording=recording), **changes)

    def _ordered_tests(self, mutant: Mutant) -> list[Test]:
        def promise(test: Test) -> tuple[int, ...]:
            kills = (self._kills[place, test.name] for place in _neighbourhoods(mutant))
            return *(-number for number in kills), sum(self.costs.get(scope, 0) for scope in test.scopes)

        return sorted(self.baseline.reaching(mutant), key=promise)

    def learn_from(self, results: Iterable[Result]) -> None:
        """Notes which tests detected which mutants. Those tests then run first for the mutants nearby."""
        for mutant, verdict in ((r.mutant, r.run.verdict) for r in results if r.run and r.rejections):
            if not (mutant.benign or verdict.cannot_run):
                self._kills.update((place, verdict.test) for place in _neighbourhoods(mutant))


def _neighbourhoods(mutant: Mutant) -> list[object]:
    """The groups of mutants that this one belongs to, the smallest first."""
    function = (mutant.file, mutant.function)
    return [(mutant.file, mutant.line), (function, mutant.family), function]
