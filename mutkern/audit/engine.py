"""The one engine: a checker runs on the originals first, and then on every fault and control."""

import logging
from collections.abc import Iterator, Mapping, Sequence

from mutkern.audit.blame import Diagnosis
from mutkern.audit.checker import Trial
from mutkern.audit.events import Outcome
from mutkern.audit.flakiness import FlakinessCheck
from mutkern.audit.reruns import Reruns
from mutkern.audit.subject import Planner, Result
from mutkern.audit.trials import OriginalTooLarge, Run
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import SEED_STEP
from mutkern.errors import BaselineError, MutkernError
from mutkern.model import Aspect, Cause, Reason, Status
from mutkern.report.schema import Entry
from mutkern.witness.state import Classification
from mutkern.words import count, duration

# The step limit catches kernels that loop. The timeout is for checkers that do, so it can be generous: a
# kernel that reaches the step limit takes 64 times as long as the original.
_TIMEOUT_SECONDS, _TIMEOUT_FACTOR = 120.0, 100.0
_MORE_THAN_COMPILING_SECONDS, _LONG_SECONDS = 20.0, 3600.0


class Audit:
    """One checker's audit of one subject."""

    def __init__(self, planner: Planner) -> None:
        self.planner, self.originals = planner, planner.originals
        self._trials, self._checker = planner.trials, planner.trials.checker
        self._is_on_gpu = False  # known once the originals have their trials

    def check_originals(self) -> None:
        """Runs the checker on each original, with several seeds to notice a verdict that varies."""
        if not self.originals:  # every problem needs another device, so all variants will be skipped
            return
        runs = max(self._trials.repeats, self.planner.least_runs_on_originals)
        seeds = [self._trials.seed + SEED_STEP * step for step in range(runs)]
        pairs = [(original, seed) for seed in seeds for original in self.originals]
        trials = [self.planner.trial(original, None, seed, seed == seeds[0]) for original, seed in pairs]
        to_come = {program: n * self._trials.repeats for program, n in self.planner.workload.items()}
        self._is_on_gpu = trials[0].target.device != "cpu"
        is_announced, costs = self._is_on_gpu or not to_come, dict[Program, float]()
        for index, run in self._runs_on_originals(trials, to_come):
            original, seed = pairs[index]
            original.runs[seed] = run
            is_timed = len(original.runs) > 1 or original.seconds > _MORE_THAN_COMPILING_SECONDS
            if is_timed and not is_announced:
                costs[original.program] = original.seconds * to_come.get(original.program, 0)
                totals = (sum(costs.values()), sum(to_come.values()))
                is_announced = warn_if_long(*totals, self._trials.pool.size)
        for original in self.originals:
            original.runs = {seed: original.runs[seed] for seed in seeds}
        slowest = max(run.verdict.seconds for original in self.originals for run in original.runs.values())
        self._trials.default_timeout = _TIMEOUT_SECONDS + _TIMEOUT_FACTOR * slowest
        self.planner.check_originals()

    def _runs_on_originals(
        self, trials: list[Trial], to_come: dict[Program, int]
    ) -> Iterator[tuple[int, Run]]:
        failed = set[Program]()
        try:
            for index, run in self._trials.stream("Auditing originals", trials):
                if run.verdict.outcome is Outcome.INVALID:
                    failed.add(program := trials[index].original)
                    if not program.is_solution or len(failed) == len(self.originals):
                        silence = f"{self._checker.name}: it gave no verdict on the correct {program.title}: "
                        raise MutkernError(("" if run.verdict.tests_run else silence) + run.verdict.message)
                yield index, run
        except OriginalTooLarge as error:
            runs, seconds = to_come.get(error.program, 0), error.cause.seconds
            whole = _whole_audit(seconds * runs, runs, self._trials.pool.size)
            total = f", which makes {whole}" if seconds and runs else ""
            advice = "Use smaller shapes, or a GPU"
            raise MutkernError(f"{self._checker.name}: {error.cause}{total}. {advice}") from None

    def require_usable(self) -> None:
        """Raises `BaselineError` unless the checker calls and accepts at least one original."""
        messages = (run.verdict.message for original in self.originals for run in original.runs.values())
        because = next((f" ({message})" for message in messages if message), "")
        if not self.originals:
            return
        if not any(original.is_called for original in self.originals):
            raise BaselineError(f"{self._checker.name}: it never calls the kernel{because}")
        if not any(original.accepted_seeds for original in self.originals):
            raise BaselineError(f"{self._checker.name}: it rejects every correct implementation{because}")

    def check_variants(
        self, classifications: Sequence[Classification], baseline: Mapping[str, Entry] | None = None
    ) -> list[Result]:
        """`baseline` has the entries of an earlier report, by id, and may be empty.

        If it is None, no gate will judge these results, so the odds of races are not measured.
        """
        self.planner.prepare([classified.mutant for classified in classifications if not classified.reason])
        results = {classified.mutant.id: self._screened(classified) for classified in classifications}
        waiting = [result.classified for result in results.values() if result.classified.reason is None]
        flakiness = FlakinessCheck(self.planner)
        for stage, batch in self.planner.batches(waiting, results.values()):
            trials = {classified.mutant.id: self._trials_of(classified) for classified in batch}
            every = iter(self._trials.run(stage, [trial for group in trials.values() for trial in group]))
            runs = {id: [next(every) for _ in group] for id, group in trials.items()}
            for id, run in flakiness.overturned({id: (trials[id][0], runs[id][0]) for id in runs}).items():
                runs[id][0] = run
            results |= {c.mutant.id: result_of(c, runs[c.mutant.id]) for c in batch}
        judged = list(results.values())
        if baseline is not None and self._is_on_gpu:  # in the simulator, the seed fixes a race's timing
            judged = Reruns(self.planner, flakiness, judged).of_races()
        concluded = self.planner.conclude(judged)
        for result in concluded if self._trials.explain else ():
            if result.run and result.rejections and result.status is Status.MISSED:
                remedy = result.run.cause.remedy if result.run.cause else None
                result.run.cause = Diagnosis(Cause.CHANCE, Aspect.REPEATS, remedy=remedy)
        return Reruns(self.planner, flakiness, concluded).of_changes(baseline or {})

    def _seeds(self, classified: Classification) -> list[int]:
        mutant = classified.mutant
        return self.planner.original_of(mutant).seeds_for(mutant)[: self._trials.repeats]

    def _screened(self, classified: Classification) -> Result:
        result = Result(classified)
        if classified.reason:
            return result
        original = self.planner.original_of(classified.mutant)
        if classified.mutant.cheat and not self._checker.runs_in_worker:
            why = "a cheat wraps a function, and a command is given a file"
            return result.classified_as(Reason.CHEAT_NEEDS_FUNCTION, why)
        if original.failure:
            why = f"the checker gave no verdict on the correct {original.program.title}"
            return result.classified_as(Reason.ORIGINAL_NOT_CALLED, why)
        if not original.is_called:
            why = f"the checker never calls the correct {original.program.title}"
            return result.classified_as(Reason.ORIGINAL_NOT_CALLED, why)
        if not self._seeds(classified):
            why = f"the checker rejects the correct {original.program.title}"
            return result.classified_as(Reason.ORIGINAL_REJECTED, why)
        return Result(self.planner.screen(classified))

    def _trials_of(self, classified: Classification) -> list[Trial]:
        original, seeds = self.planner.original_of(classified.mutant), self._seeds(classified)
        return [self.planner.trial(original, classified, seed, seed == seeds[0]) for seed in seeds]


def result_of(classified: Classification, runs: Sequence[Run]) -> Result:
    """Joins the runs of one variant. The first gives the status, unless any of them has no verdict."""
    result = Result(classified, runs[0], len(runs), sum(run.verdict.how is not None for run in runs))
    for verdict in (run.verdict for run in runs):
        if verdict.outcome is Outcome.INVALID:
            return Result(classified).classified_as(Reason.NOT_JUDGED, verdict.message)
        if verdict.outcome is Outcome.REJECTED and not (verdict.is_called or verdict.cannot_run):
            why = f"the checker failed before it called the kernel: {verdict.message}"
            return Result(classified).classified_as(Reason.NOT_JUDGED, why)
    return result


def _whole_audit(seconds: float, runs: int, workers: int) -> str:
    return f"about {duration(seconds / workers)} for {count(runs, 'run')} on {count(workers, 'worker')}"


def warn_if_long(seconds: float, runs: int, workers: int) -> bool:
    """Warns if the simulator will need over an hour. `seconds` is the time of all runs together."""
    if is_long := seconds / workers > _LONG_SECONDS:
        advice = "Use smaller shapes, a GPU, --sample or --shard"
        estimate = _whole_audit(seconds, runs, workers)
        logging.getLogger("mutkern").warning(f"WARNING: the simulator will need {estimate}. {advice}.")
    return is_long
