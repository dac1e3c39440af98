"""The controller's side of an audit: originals first, then every fault and every control."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mutkern.audit.cause import Cause
from mutkern.audit.checker import Checker
from mutkern.audit.evidence import Evidence
from mutkern.audit.explain import explain
from mutkern.audit.jobs import Run, run_on_original, run_on_variant
from mutkern.corpus.loader import LoadedProblem
from mutkern.corpus.problem import Problem
from mutkern.corpus.program import Program
from mutkern.device import Target
from mutkern.errors import BaselineError, MutkernError
from mutkern.mutate.mutants import Mutant
from mutkern.mutate.rule import SECOND_STREAM
from mutkern.witness.survey import Standing, Survey, vouch_for_originals
from mutkern.workers.notebook import map_with_notebooks
from mutkern.workers.nursery import Failure
from mutkern.workers.pool import Pool

# The step limit catches kernels that loop. This is for checkers that do, so it can be generous: a
# kernel that reaches the limit takes 64 times as long as the original.
TIMEOUT_SECONDS, TIMEOUT_FACTOR = 120.0, 100.0
_RUNS_ON_ORIGINALS = 5
_SEED_STEP = 7919  # each call of a run takes the next seed for its timing, so runs keep apart


@dataclass(frozen=True)
class Original:
    problem: Problem
    program: Program
    runs: dict[int, Run]  # by seed

    @property
    def accepted_seeds(self) -> list[int]:
        return [
            seed for seed, run in self.runs.items() if run.verdict.outcome == "accepted" and run.verdict.calls
        ]

    @property
    def is_called(self) -> bool:
        return any(run.verdict.calls for run in self.runs.values())


@dataclass(frozen=True)
class Result:
    """`status` is what the report shows: detected or missed, accepted or rejected, or why it is left out.

    It is that of the first run, and so are `reason`, `how` and `evidence`.
    """

    standing: Standing
    status: str
    reason: str = ""
    how: str | None = None
    runs: int = 0
    rejections: int = 0
    evidence: Evidence = field(default_factory=Evidence)
    cause: Cause | None = None


@dataclass
class Examinee:
    """One problem's chosen mutants. They are examined once, when the first checker has shown that it works."""

    survey: Survey
    chosen: Sequence[Mutant]

    @classmethod
    def vouched_for(
        cls, groups: Sequence[tuple[LoadedProblem, list[Mutant], list[Mutant]]], target: Target, pool: Pool
    ) -> list[Examinee]:
        work = [cls(Survey(loaded, mutants, target, pool), chosen) for loaded, mutants, chosen in groups]
        vouch_for_originals([each.survey for each in work])
        return work

    @functools.cached_property
    def standings(self) -> list[Standing]:
        return self.survey.examine(self.chosen)


@dataclass(frozen=True)
class Audit:
    checker: Checker
    seed: int = 0
    timeout: float | None = None
    repeats: int = 1
    recordings: Path | None = None  # an empty folder. Without one, nothing is measured or explained

    def run(self, work: Sequence[Examinee]) -> tuple[list[Original], list[Result]]:
        baselines = [self.check_originals(each.survey) for each in work]
        originals = [original for baseline in baselines for original in baseline]
        self._require_usable(originals)
        results = []
        for each, baseline in zip(work, baselines, strict=True):
            results += self.check_variants(each.survey, each.standings, baseline)
        return originals, results

    def check_originals(self, survey: Survey) -> list[Original]:
        """Each several times, to notice a verdict that varies."""
        seeds = [self.seed + _SEED_STEP * step for step in range(max(self.repeats, _RUNS_ON_ORIGINALS))]
        originals = [Original(survey.loaded.problem, program, {}) for program in survey.loaded.originals]
        trials = [(original, seed) for seed in seeds for original in originals]
        jobs = [
            (
                survey.bench,
                self.checker,
                original.program,
                seed,
                self.recordings if seed == self.seed else None,
            )
            for original, seed in trials
        ]
        runs = survey.pool.map("Auditing originals", run_on_original, jobs, self.timeout)
        for (original, seed), run in zip(trials, runs, strict=True):
            if isinstance(run, Failure):
                path, name = self.checker.path, original.program.name
                raise MutkernError(f"{path}: it gave no verdict on the correct {name}: {run.reason}")
            if run.verdict.outcome == "invalid":
                raise MutkernError(run.verdict.message)
            original.runs[seed] = run
        return originals

    def _require_usable(self, originals: list[Original]) -> None:
        messages = (run.verdict.message for original in originals for run in original.runs.values())
        because = next((f" ({message})" for message in messages if message), "")
        if not any(original.is_called for original in originals):
            raise BaselineError(f"{self.checker.path}: check() never calls the kernel{because}")
        if not any(original.accepted_seeds for original in originals):
            raise BaselineError(f"{self.checker.path}: it rejects every correct implementation{because}")

    def check_variants(
        self, survey: Survey, standings: Sequence[Standing], baseline: list[Original]
    ) -> list[Result]:
        originals = {original.program: original for original in baseline}
        results, seeds = {}, {}
        for standing in standings:
            mutant, original = standing.mutant, originals[standing.mutant.original]
            # On a seed at which the checker rejects the original, it would "detect" all of its faults.
            usable = original.accepted_seeds if standing.status == "fault" else list(original.runs)
            if standing.status not in ("fault", "control"):
                results[mutant.id] = Result(standing, standing.status, standing.reason)
            elif mutant.program.cheat and not self.checker.takes_cheats:
                why = "a cheat wraps a function, and a command is given a file"
                results[mutant.id] = Result(standing, "skipped", why)
            elif not (usable and original.is_called):
                why = "rejects" if original.is_called else "never calls"
                results[mutant.id] = Result(
                    standing, "skipped", f"the checker {why} the correct {original.program.name}"
                )
            else:
                seeds[mutant.id] = usable[: self.repeats]
        slowest = max(run.verdict.seconds for original in baseline for run in original.runs.values())
        timeout = self.timeout or TIMEOUT_SECONDS + TIMEOUT_FACTOR * slowest
        trials = [(standing, seed) for standing in standings for seed in seeds.get(standing.mutant.id, ())]
        jobs = [
            (
                survey.bench,
                self.checker,
                s.mutant.program,
                seed,
                self._folder(s, seed == seeds[s.mutant.id][0]),
                s.status == "fault",
            )
            for s, seed in trials
        ]
        for (standing, _), run in zip(
            trials, survey.pool.map("Auditing", run_on_variant, jobs, timeout), strict=True
        ):
            results[standing.mutant.id] = _combined(
                results.get(standing.mutant.id), self._result(standing, run)
            )
        if self.recordings:
            misses = [result for result in results.values() if result.status == "missed"]
            for miss, cause in zip(misses, self._explain(survey, misses, seeds), strict=True):
                results[miss.standing.mutant.id] = replace(miss, cause=cause)
        return [results[standing.mutant.id] for standing in standings]

    def _folder(self, standing: Standing, is_first: bool) -> Path | None:
        # Copying the outputs takes time, which would decide a race between streams.
        return self.recordings if is_first and standing.mutant.needs != SECOND_STREAM else None

    def _explain(
        self, survey: Survey, misses: list[Result], seeds: dict[str, list[int]]
    ) -> list[Cause | None]:
        jobs = [
            (
                survey.bench,
                self.checker,
                seeds[m.standing.mutant.id][0],
                m.standing.mutant,
                m.standing.witness,
                m.evidence,
            )
            for m in misses
            if not m.rejections
        ]
        found = iter(map_with_notebooks(survey.pool, "Explaining misses", explain, jobs))
        causes = [Cause("chance", "repeats") if miss.rejections else next(found) for miss in misses]
        return [None if isinstance(cause, Failure) else cause for cause in causes]

    def _result(self, standing: Standing, run: Run | Failure) -> Result:
        if isinstance(run, Failure):
            return Result(standing, "error", run.reason)
        verdict = run.verdict
        message = verdict.message.replace(f"{self.checker.path.parent}/", "")
        if verdict.outcome == "invalid":
            return Result(standing, "error", message)
        if verdict.outcome == "rejected" and not verdict.calls:
            return Result(standing, "error", f"the checker failed before it called the kernel: {message}")
        status = verdict.outcome if standing.status == "control" else "detected" if verdict.how else "missed"
        return Result(standing, status, message, verdict.how, 1, int(bool(verdict.how)), run.evidence)


def _combined(so_far: Result | None, latest: Result) -> Result:
    if so_far is None or latest.status == "error":
        return latest
    if so_far.status == "error":
        return so_far
    return replace(so_far, runs=so_far.runs + 1, rejections=so_far.rejections + latest.rejections)
