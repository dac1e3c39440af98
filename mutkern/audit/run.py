"""The controller's side of an audit: originals first, then every fault and every control."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mutkern.audit import estimate
from mutkern.audit.cause import Cause
from mutkern.audit.checker import Checker
from mutkern.audit.jobs import Run, run_on_original, run_on_variant
from mutkern.audit.resume_log import ResumeLog
from mutkern.corpus.problem import Problem
from mutkern.corpus.program import Program
from mutkern.device.base import TooLarge
from mutkern.errors import BaselineError, MutkernError
from mutkern.witness.state import Classification, ProblemState
from mutkern.workers.pool import Failure, Pool

# The step limit catches kernels that loop. This is for checkers that do, so it can be generous: a
# kernel that reaches the limit takes 64 times as long as the original.
TIMEOUT_SECONDS, TIMEOUT_FACTOR = 120.0, 100.0
_RUNS_ON_ORIGINALS = 5
_SEED_STEP = 7919  # each call of a run takes the next seed for its timing, so runs keep apart
_MORE_THAN_COMPILING_SECONDS = 20.0


@dataclass(frozen=True)
class Original:
    state: ProblemState
    program: Program
    runs: dict[int, Run]  # by seed

    @property
    def problem(self) -> Problem:
        return self.state.loaded.problem

    @property
    def accepted_seeds(self) -> list[int]:
        return [
            seed for seed, run in self.runs.items() if run.verdict.outcome == "accepted" and run.verdict.calls
        ]

    @property
    def is_called(self) -> bool:
        return any(run.verdict.calls for run in self.runs.values())

    @property
    def seconds(self) -> float:
        """Of the quickest run, which had nothing to compile."""
        return min(run.verdict.seconds for run in self.runs.values())


@dataclass(frozen=True, slots=True)
class Result:
    """`status` is what the report shows: detected or missed, accepted or rejected, or why it is left out.

    It is that of the first run, and so is all else but the counts.
    """

    classified: Classification
    status: str
    reason: str = ""
    how: str | None = None
    runs: int = 0
    rejections: int = 0
    error: float | None = None
    exposed: str | None = None
    cause: Cause | None = None


@dataclass(frozen=True)
class Audit:
    pool: Pool
    checker: Checker
    seed: int = 0
    timeout: float | None = None
    repeats: int = 1
    recordings: Path | None = None  # an empty folder. Without one, nothing is measured or explained
    log: ResumeLog = field(default_factory=ResumeLog)
    name: str = ""  # among the checkers that share the ledger

    def check_originals(
        self, states: Sequence[ProblemState], workload: Mapping[Program, int] | None = None
    ) -> list[Original]:
        """Each several times, to notice a verdict that varies. `workload` counts the variants to come."""
        seeds = [self.seed + _SEED_STEP * step for step in range(max(self.repeats, _RUNS_ON_ORIGINALS))]
        groups = [[Original(s, program, {}) for program in s.loaded.originals] for s in states]
        originals = [original for group in groups for original in group]
        trials = [(original, seed) for group in groups for seed in seeds for original in group]
        jobs = {
            f"{o.problem.name} {o.program.name} {seed}": (
                *(o.state.context, self.checker, o.program, seed),
                self.recordings if seed == self.seed else None,
            )
            for o, seed in trials
        }
        to_come = {program: number * self.repeats for program, number in (workload or {}).items()}
        is_told, costs = states[0].context.target.device != "cpu", dict[Program, float]()
        for index, run in self._runs("Auditing originals", run_on_original, jobs, self.timeout, self.name):
            original, seed = trials[index]
            original.runs[seed] = self._require_verdict(original, run, to_come.get(original.program, 0))
            if not is_told and (len(original.runs) > 1 or original.seconds > _MORE_THAN_COMPILING_SECONDS):
                costs[original.program] = original.seconds * to_come.get(original.program, 0)
                is_told = estimate.warn_if_long(sum(costs.values()), sum(to_come.values()), self.pool.size)
        return [replace(o, runs={seed: o.runs[seed] for seed in seeds}) for o in originals]

    def _require_verdict(self, original: Original, run: Run | Failure | TooLarge, to_come: int) -> Run:
        if isinstance(run, TooLarge):
            whole = estimate.whole_audit(run.seconds * to_come, to_come, self.pool.size)
            total = f", which makes {whole}" if run.seconds and to_come else ""
            raise MutkernError(f"{self.checker.path}: {run}{total}. Use smaller shapes, or a GPU")
        if isinstance(run, Failure):
            path, name = self.checker.path, original.program.name
            raise MutkernError(f"{path}: it gave no verdict on the correct {name}: {run.reason}")
        if run.verdict.outcome == "invalid":
            raise MutkernError(run.verdict.message)
        return run

    def require_usable(self, originals: list[Original]) -> None:
        messages = (run.verdict.message for original in originals for run in original.runs.values())
        because = next((f" ({message})" for message in messages if message), "")
        if not any(original.is_called for original in originals):
            raise BaselineError(f"{self.checker.path}: check() never calls the kernel{because}")
        if not any(original.accepted_seeds for original in originals):
            raise BaselineError(f"{self.checker.path}: it rejects every correct implementation{because}")

    def check_variants(
        self, classifications: Sequence[Classification], baseline: list[Original]
    ) -> list[Result]:
        originals = {original.program: original for original in baseline}
        results, jobs, trials = {}, {}, []
        for classified in classifications:
            mutant, original = classified.mutant, originals[classified.mutant.original]
            # On a seed at which the checker rejects the original, it would "detect" all of its faults.
            usable = original.accepted_seeds if classified.status == "fault" else list(original.runs)
            if classified.status not in ("fault", "control"):
                results[mutant.id] = Result(classified, classified.status, classified.reason)
            elif mutant.cheat and not self.checker.takes_cheats:
                why = "a cheat wraps a function, and a command is given a file"
                results[mutant.id] = Result(classified, "skipped", why)
            elif not (usable and original.is_called):
                verb = "rejects" if original.is_called else "never calls"
                why = f"the checker {verb} the correct {original.program.name}"
                results[mutant.id] = Result(classified, "skipped", why)
            else:
                for seed in usable[: self.repeats]:
                    folder = self.recordings if seed == usable[0] else None
                    job = (original.state.context, self.checker, mutant, seed, folder, classified.witness)
                    jobs[f"{mutant.id} {seed}"] = job
                    trials.append(classified)
        slowest = max(run.verdict.seconds for original in baseline for run in original.runs.values())
        timeout = self.timeout or TIMEOUT_SECONDS + TIMEOUT_FACTOR * slowest
        runs = collections.defaultdict[str, dict[int, Result]](dict)
        for index, run in self._runs("Auditing", run_on_variant, jobs, timeout):
            runs[trials[index].mutant.id][index] = self._result(trials[index], run)
        for name, own in runs.items():
            results[name] = _combined([own[index] for index in sorted(own)], self.recordings is not None)
        return [results[classified.mutant.id] for classified in classifications]

    def _runs(
        self,
        stage: str,
        function: Callable[..., Any],
        jobs: dict[str, tuple[Any, ...]],
        timeout: float | None,
        user: str | None = None,
    ) -> Iterator[tuple[int, Any]]:
        """From the ledger where it has them. One without a verdict is not kept, so it is tried again."""
        missing = []
        for index, (name, job) in enumerate(jobs.items()):
            if (kept := self.log.get(key := f"{self.name} {name}")) is None:
                missing.append((index, key, job))
            else:
                yield index, Run.from_json(kept)
        stage += f" for {self.name}" if self.name else ""
        for number, run in self.pool.stream(stage, function, [job for *_, job in missing], timeout):
            index, key, _ = missing[number]
            if isinstance(run, Run) and run.verdict.outcome != "invalid" and run.verdict.calls:
                self.log.depend_on(run.verdict.files, user)
                self.log.put(key, run.to_json())
            yield index, run

    def _result(self, classified: Classification, run: Run | Failure) -> Result:
        if isinstance(run, Failure):
            return Result(classified, "error", run.reason)
        verdict = run.verdict
        message = verdict.message.replace(f"{self.checker.path.parent}/", "")
        if verdict.outcome == "invalid":
            return Result(classified, "error", message)
        if verdict.outcome == "rejected" and not verdict.calls:
            return Result(classified, "error", f"the checker failed before it called the kernel: {message}")
        status = (
            verdict.outcome if classified.status == "control" else "detected" if verdict.how else "missed"
        )
        rejections = int(bool(verdict.how))
        return Result(
            classified, status, message, verdict.how, 1, rejections, run.error, run.exposed, run.cause
        )


def _combined(runs: list[Result], is_explained: bool) -> Result:
    if failed := [result for result in runs if result.status == "error"]:
        return failed[-1]
    result = replace(runs[0], runs=len(runs), rejections=sum(run.rejections for run in runs))
    is_luck = is_explained and result.status == "missed" and result.rejections
    return replace(result, cause=Cause("chance", "repeats")) if is_luck else result
