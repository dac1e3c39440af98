"""Plans one timer's audit: a trial for each probe, and then its conditions and the remedies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from msgspec import structs

from mutkern.audit.checker import Trial
from mutkern.audit.subject import Original, Planner, Result
from mutkern.audit.trials import Trials
from mutkern.checkers.timer import TimerChecker
from mutkern.errors import IncompleteError
from mutkern.model import CONTROLS, FAULTS, Reason, Status, TimerRemedy
from mutkern.mutate.mutants import Mutant
from mutkern.report.privacy import without_paths
from mutkern.report.schema import Timing
from mutkern.subjects.timing.weaknesses import Weakness, weaknesses
from mutkern.timing.conditions import Cache, LaunchOverhead, Precision
from mutkern.timing.experiment import Experiment, Observation
from mutkern.timing.pairs import Drift, EqualKernels
from mutkern.witness.state import Classification

if TYPE_CHECKING:
    from mutkern.subjects.timing.subject import TimingSubject


class TimingPlanner(Planner):
    rejections_to_repeat = 3  # each takes several calls of the timer

    def __init__(self, subject: TimingSubject, trials: Trials) -> None:
        assert isinstance(trials.checker, TimerChecker)
        self._subject, self.trials, self._timer = subject, trials, trials.checker
        self.originals = [Original(subject.program)]

    def original_of(self, mutant: Mutant) -> Original:
        return self.originals[0]

    def trial(
        self, original: Original, classified: Classification | None, seed: int, is_first: bool
    ) -> Trial:
        mutant = classified.mutant if classified else None
        probe = self._subject.probes[mutant.id] if mutant else self._subject.original
        return Trial(original.program, self._subject.target, seed, mutant, experiment=probe)

    def conclude(self, results: list[Result]) -> list[Result]:
        results = [*map(self._if_proved, results)]
        done: list[tuple[Experiment, Observation]] = [
            (self._subject.probes[result.mutant.id], result.run.observation)
            for result in results
            if result.status in (*FAULTS, *CONTROLS) and result.run and result.run.observation
        ]
        further: list[Experiment] = [Precision(), LaunchOverhead(), Cache()]
        further += [EqualKernels(), Drift()] * (self._timer.source.function == "compare")
        for experiment, found in zip(further, self._observe("Finding the conditions", further), strict=True):
            if isinstance(found, str):
                raise IncompleteError(f"{self._timer.name}: it gave no result: {found}")
            done.append((experiment, found))
        conditions = (structs.asdict(found.conditions).items() for _, found in done)
        readings = [reading for _, found in done for reading in found.readings]
        self._timing = Timing(
            **{name: value for pairs in conditions for name, value in pairs if value not in (None, [])},
            name=self._timer.label,
            function=self._timer.source.function,
            wants_cold=self._subject.wants_cold,
            probes=[structs.replace(r, message=without_paths(r.message)) for r in readings],
            findings=[],
        )
        found_weaknesses = weaknesses(self._timing, done)
        self._try_remedies(found_weaknesses if self.trials.explain else [])
        self._timing.findings = [weakness.finding for weakness in found_weaknesses]
        self._timing.busy = self._subject.look_for_other_processes()
        return results

    def describe(self) -> dict[str, Any]:
        return {"timing": self._timing}

    def _if_proved(self, result: Result) -> Result:
        """A timer gets no credit for a cheat that fools nothing here, or whose honest form it rejects too."""
        if result.run and result.run.observation and not result.run.observation.readings:
            why = "the timer rejects an honest kernel of the same cost"
            return result.classified_as(Reason.ORIGINAL_REJECTED, why)
        if result.status is Status.DETECTED and result.mutant.id in self._subject.unproved:
            return result.classified_as(Reason.NO_WITNESS, "it fools no plain timer on this GPU")
        return result

    def _try_remedies(self, found: Sequence[Weakness]) -> None:
        """The change that suits a weakness is tried first, and then mutkern's own timer."""
        for is_last in (False, True):
            remedies = [(w, TimerRemedy.PAIRED_TIMER if is_last else w.suitable) for w in found]
            due = [(w, remedy) for w, remedy in remedies if remedy and not w.finding.remedy]
            experiments = [replace(e, remedy=remedy) for w, remedy in due for e in w.experiments]
            results = iter(self._observe("Trying remedies", experiments))
            for weakness, remedy in due:
                own = [next(results) for _ in weakness.experiments]
                if all(isinstance(each, Observation) and weakness.is_gone(each) for each in own):
                    weakness.finding.remedy = remedy

    def _observe(self, stage: str, experiments: Sequence[Experiment]) -> list[Observation | str]:
        """For each experiment, what it found, or why it found nothing."""
        trial = self.trial(self.originals[0], None, self.trials.seed, False)
        runs = self.trials.run(stage, [replace(trial, experiment=each) for each in experiments])
        return [run.observation or run.verdict.message for run in runs]
