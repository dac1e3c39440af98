"""Takes back the detections of a checker that rejects kernels at random.

Most checkers repeat their verdict when they get the same seed again, and a few repeated runs show that. Only
for the others is there more to do.
"""

import collections
import logging
import math
from collections.abc import Mapping
from dataclasses import replace

from mutkern.audit.checker import Trial
from mutkern.audit.events import Outcome
from mutkern.audit.subject import Original, Planner
from mutkern.audit.trials import Run
from mutkern.model import Rejection

# Rejections that are repeated for each failing test, if each run needs a new process.
_SAMPLE_IN_PROCESS = 3
_RUNS_ON_ORIGINAL = 20
_CHANCE_OF_FALSE_DETECTION, _MOST_RUNS = 1e-3, 60


class FlakinessCheck:
    """Remembers what it has learnt about the checker from one batch of variants to the next."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self._trials = planner, planner.trials
        self._size = (
            planner.rejections_to_repeat if self._trials.checker.runs_in_worker else _SAMPLE_IN_PROCESS
        )
        self._sampled = collections.Counter[str | None]()
        self._has_flipped = False
        self._rates: dict[tuple[int, int], float] = {}

    def overturned(self, runs: Mapping[str, tuple[Trial, Run]]) -> dict[str, Run]:
        """Takes each variant's first run, by id. Returns an accepting run for each that chance rejected."""
        rejected = {id: pair for id, pair in runs.items() if _may_be_chance(*pair)}
        sample = [replace(runs[id][0], recording=None) for id in self._sample(rejected)]
        if self._trials.checker.runs_in_worker:  # with few rejections, each is repeated several times
            sample = (sample * self._size)[: self._size]
        again = self._trials.run(
            "Repeating some rejections", [replace(t, attempt=-n) for n, t in enumerate(sample, 1)]
        )
        self._has_flipped |= any(run.verdict.outcome is Outcome.ACCEPTED for run in again)
        needed, accepted = (
            {id: self._runs_needed(trial) for id, (trial, _) in rejected.items()},
            dict[str, Run](),
        )
        for attempt in range(2, 1 + max(needed.values(), default=0)):
            due = [id for id in needed if attempt <= needed[id] and id not in accepted]
            again = self._trials.run(
                "Ruling out chance", [replace(runs[id][0], attempt=attempt) for id in due]
            )
            accepted |= {
                id: r for id, r in zip(due, again, strict=True) if r.verdict.outcome is Outcome.ACCEPTED
            }
        return accepted

    def is_flaky(self, original: Original, must_measure: bool = False) -> bool:
        """Whether it was seen to reject the original with the seed that the faults get."""
        seed = original.accepted_seeds[0]
        return bool(self._rate(original, seed) if must_measure else self._rates.get((id(original), seed)))

    def _sample(self, rejected: Mapping[str, tuple[Trial, Run]]) -> list[str]:
        """Prefers the variants with the smallest errors, which a checker is least likely to have noticed."""
        chosen = []
        for id, (trial, run) in sorted(rejected.items(), key=lambda item: item[1][1].error or 0):
            # A race gives another result in each run on a GPU, whatever the checker.
            if (
                trial.mutant
                and trial.mutant.family != "sync"
                and self._sampled[run.verdict.test] < self._size
            ):
                self._sampled[run.verdict.test] += 1
                chosen.append(id)
        return chosen

    def _runs_needed(self, trial: Trial) -> int:
        """How many rejections in a row are too unlikely to be chance."""
        assert trial.mutant is not None
        original = self._planner.original_of(trial.mutant)
        is_suspect = self._has_flipped or len(original.accepted_seeds) < len(original.runs)
        if is_suspect and (rate := self._rate(original, trial.seed)):
            return min(math.ceil(math.log(_CHANCE_OF_FALSE_DETECTION) / math.log(rate)), _MOST_RUNS)
        # It may fail too seldom to have been seen to on the original.
        return 2 if self._has_flipped and trial.mutant.family != "sync" else 1

    def _rate(self, original: Original, seed: int) -> float:
        """A high estimate of how often the checker rejects the original with this seed. It may be 0."""
        if (key := (id(original), seed)) not in self._rates:
            trial = replace(self._planner.trial(original, None, seed, False), recording=None)
            trials = [replace(trial, attempt=1 + attempt) for attempt in range(_RUNS_ON_ORIGINAL)]
            runs = self._trials.run("Measuring flakiness", trials)
            if rejections := sum(run.verdict.outcome is Outcome.REJECTED for run in runs):
                what = f"it rejected the correct {original.program.name} in {rejections} of {len(runs)} runs"
                advice = "A fault counts as detected only if it is rejected too often for that to be chance"
                logging.getLogger("mutkern").warning(f"WARNING: the checker is flaky: {what}. {advice}.")
            self._rates[key] = min((rejections + 2) / len(runs), 0.95) if rejections else 0.0
        return self._rates[key]


def _may_be_chance(trial: Trial, run: Run) -> bool:
    """A crash or a hang is the variant's own doing. A control that chance rejects is still a false kill."""
    is_rejected = run.verdict.how in (Rejection.CHECK, Rejection.EXCEPTION) and not run.verdict.cannot_run
    return is_rejected and trial.mutant is not None and not trial.mutant.benign
