"""Runs a checker again, with the same seed, on the variants whose verdicts may have come by chance."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from mutkern.audit.events import Outcome
from mutkern.audit.flakiness import FlakinessCheck
from mutkern.audit.subject import Planner, Result
from mutkern.model import UNPROVED, Rejection, Status
from mutkern.report.schema import Entry

# The runs of each race, in all. A run in a worker is cheap, and a new process is not.
_RACE_RUNS_IN_WORKER, _RACE_RUNS_IN_PROCESS = 10, 5
# Every changed verdict gets a few more runs, and then many until one has proved to be lasting.
_FEW_RUNS, _MANY_RUNS = 4, 60
_FIRST_ATTEMPT = 1000  # above those of the flakiness check


class Reruns:
    """Adds runs to results. A status stays that of the first run."""

    def __init__(self, planner: Planner, flakiness: FlakinessCheck, results: Iterable[Result]) -> None:
        self._planner, self._trials, self._flakiness = planner, planner.trials, flakiness
        self._results = {result.mutant.id: result for result in results}

    def of_races(self) -> list[Result]:
        """Measures how often each race is detected."""
        in_worker = self._trials.checker.runs_in_worker
        races = [id for id, result in self._results.items() if self._is_race(result)]
        self._extend("Repeating races", races, _RACE_RUNS_IN_WORKER if in_worker else _RACE_RUNS_IN_PROCESS)
        return list(self._results.values())

    def of_changes(self, baseline: Mapping[str, Entry]) -> list[Result]:
        """Repeats each verdict that is worse than the baseline's, so that a gate can rule out chance."""
        changed = [id for id in self._results if id in baseline and self._is_worse(id, baseline[id])]
        self._extend("Repeating changed verdicts", changed, _FEW_RUNS)
        for id in sorted(changed, key=lambda id: baseline[id].varies):
            if not self._has_varied(id):
                self._extend("Ruling out chance", [id], _MANY_RUNS)
                if not (self._has_varied(id) or baseline[id].varies):
                    break  # the gate fails, whatever the others do
        return list(self._results.values())

    def _is_race(self, result: Result) -> bool:
        mutant = result.mutant
        if not (result.run and (mutant.family == "sync" or mutant.races_the_recorder)) or mutant.benign:
            return False
        # A deadlock or a GPU exception must not be provoked again and again.
        if result.run.verdict.how in (Rejection.CRASH, Rejection.HANG) or result.run.verdict.cannot_run:
            return False
        return not self._flakiness.is_flaky(self._planner.original_of(mutant))

    def _is_worse(self, id: str, old: Entry) -> bool:
        result = self._results[id]
        if result.mutant.benign:
            return result.status is Status.FALSE_KILL and old.status is Status.ACCEPTED
        # The witness of a race may fail to show it, too. The baseline has proved it wrong, though.
        is_lost = result.status is Status.MISSED or result.classified.reason in UNPROVED
        if not (is_lost and old.status is Status.DETECTED):
            return False
        # The rejections of a flaky checker would excuse any loss.
        original = self._planner.original_of(result.mutant)
        return bool(original.accepted_seeds) and not self._flakiness.is_flaky(original, must_measure=True)

    def _has_varied(self, id: str) -> bool:
        result = self._results[id]
        return result.rejections < result.runs if result.mutant.benign else result.rejections > 0

    def _extend(self, stage: str, ids: list[str], runs: int) -> None:
        due = []
        for result in (self._results[id] for id in ids):
            original = self._planner.original_of(result.mutant)
            trial = self._planner.trial(
                original, result.classified, original.seeds_for(result.mutant)[0], False
            )
            attempts = range(_FIRST_ATTEMPT + result.runs, _FIRST_ATTEMPT + runs)
            due += [(result.mutant.id, replace(trial, attempt=attempt)) for attempt in attempts]
        for (id, _), run in zip(due, self._trials.run(stage, [trial for _, trial in due]), strict=True):
            if run.verdict.outcome is not Outcome.INVALID and run.verdict.is_called:
                result, is_rejected = self._results[id], run.verdict.outcome is Outcome.REJECTED
                self._results[id] = replace(
                    result, runs=result.runs + 1, rejections=result.rejections + is_rejected
                )
