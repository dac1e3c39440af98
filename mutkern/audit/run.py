"""The controller's side of an audit: originals first, then every fault and every control."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mutkern.audit.checker import Checker, Verdict, run_checker
from mutkern.corpus.program import Program
from mutkern.errors import BaselineError, MutkernError
from mutkern.mutate.mutants import Mutant
from mutkern.witness.survey import Standing, Survey
from mutkern.workers.nursery import Failure

# The step limit catches kernels that loop. This is for checkers that do, so it can be generous: a
# kernel that reaches the limit takes 64 times as long as the original.
_TIMEOUT_SECONDS, _TIMEOUT_FACTOR = 120.0, 100.0


@dataclass(frozen=True)
class Original:
    problem: str
    program: Program
    verdict: Verdict


@dataclass(frozen=True)
class Result:
    """`status` is what the report shows: detected or missed, accepted or rejected, or why it is left out."""

    standing: Standing
    status: str
    reason: str = ""
    how: str | None = None


@dataclass(frozen=True)
class Audit:
    checker: Checker
    seed: int
    timeout: float | None

    def run(self, work: Sequence[tuple[Survey, Sequence[Mutant]]]) -> tuple[list[Original], list[Result]]:
        for survey, _ in work:
            survey.vouch_for_originals()
        baselines = [self._check_originals(survey) for survey, _ in work]
        originals = [original for baseline in baselines for original in baseline]
        self._require_usable(originals)
        results = []
        for (survey, chosen), baseline in zip(work, baselines, strict=True):
            results += self._check_variants(survey, survey.examine(chosen), baseline)
        return originals, results

    def _check_originals(self, survey: Survey) -> list[Original]:
        programs = survey.loaded.originals
        jobs = [(survey.bench, self.checker, program, self.seed) for program in programs]
        originals = []
        for program, verdict in zip(
            programs, survey.pool.map("Auditing originals", run_checker, jobs, self.timeout), strict=True
        ):
            if isinstance(verdict, Failure):
                raise MutkernError(
                    f"{self.checker.path}: it gave no verdict on the correct {program.name}: {verdict.reason}"
                )
            if verdict.outcome == "invalid":
                raise MutkernError(verdict.message)
            originals.append(Original(survey.loaded.problem.name, program, verdict))
        return originals

    def _require_usable(self, originals: list[Original]) -> None:
        path, verdicts = self.checker.path, [original.verdict for original in originals]
        because = next((f" ({verdict.message})" for verdict in verdicts if verdict.message), "")
        if not any(verdict.calls for verdict in verdicts):
            raise BaselineError(f"{path}: check() never calls the kernel{because}")
        if all(_unusable(verdict) for verdict in verdicts):
            raise BaselineError(f"{path}: it rejects every correct implementation{because}")

    def _check_variants(
        self, survey: Survey, standings: list[Standing], baseline: list[Original]
    ) -> list[Result]:
        verdicts = {original.program: original.verdict for original in baseline}
        results, to_run = {}, []
        for standing in standings:
            mutant, verdict = standing.mutant, verdicts[standing.mutant.original]
            if standing.status not in ("fault", "control"):
                results[mutant.id] = Result(standing, standing.status, standing.reason)
            elif (why := _unusable(verdict)) and (standing.status == "fault" or not verdict.calls):
                # A checker that rejects the original would "detect" all of its faults.
                results[mutant.id] = Result(
                    standing, "skipped", f"the checker {why} the correct {mutant.original.name}"
                )
            else:
                to_run.append(standing)
        timeout = self.timeout or _TIMEOUT_SECONDS + _TIMEOUT_FACTOR * max(
            v.seconds for v in verdicts.values()
        )
        jobs = [(survey.bench, self.checker, standing.mutant.program, self.seed) for standing in to_run]
        for index, answer in survey.pool.stream("Auditing", run_checker, jobs, timeout):
            results[to_run[index].mutant.id] = self._result(to_run[index], answer)
        return [results[standing.mutant.id] for standing in standings]

    def _result(self, standing: Standing, verdict: Verdict | Failure) -> Result:
        if isinstance(verdict, Failure):
            return Result(standing, "error", verdict.reason)
        message = verdict.message.replace(f"{self.checker.path.parent}/", "")
        if verdict.outcome == "invalid":
            return Result(standing, "error", message)
        if verdict.outcome == "rejected" and not verdict.calls:
            return Result(standing, "error", f"the checker failed before it called the kernel: {message}")
        if standing.status == "fault":
            return Result(standing, "detected" if verdict.how else "missed", message, verdict.how)
        return Result(standing, verdict.outcome, message, verdict.how)


def _unusable(verdict: Verdict) -> str:
    """Why a verdict on an original rules out scoring its faults, if it does."""
    return "never calls" if not verdict.calls else "rejects" if verdict.outcome == "rejected" else ""
