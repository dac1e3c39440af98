"""Finds by experiment why a library's tests passed although a variant was wrong in their own calls."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mutkern.audit.blame import Corruption, Diagnosis, blame_comparison, blame_memory
from mutkern.audit.checker import Trial
from mutkern.audit.events import Outcome
from mutkern.audit.trials import Difference, Trials
from mutkern.model import Aspect, Cause, Symptom
from mutkern.mutate.mutants import Mutant
from mutkern.mutate.rule import SECOND_STREAM
from mutkern.subjects.library.recording import CompareAnswers
from mutkern.subjects.library.trial_maker import TrialMaker


def blame_tests(
    misses: Mapping[Mutant, Sequence[Difference]], maker: TrialMaker, trials: Trials
) -> dict[Mutant, Diagnosis]:
    """Finds the cause of each miss. An experiment needs a new process, so they run in batches."""
    known: dict[Mutant, dict[Corruption, bool]] = {mutant: {} for mutant in misses}
    found = {}
    while known:
        due = {}
        for mutant in list(known):
            try:
                found[mutant] = _diagnose(misses[mutant][0], known[mutant])
                del known[mutant]
            except KeyError as unknown:
                due[mutant] = unknown.args[0]
        experiments = [_experiment(maker, mutant, misses[mutant], due[mutant]) for mutant in due]
        for mutant, run in zip(due, trials.run("Explaining misses", experiments), strict=True):
            known[mutant][due[mutant]] = run.verdict.outcome is Outcome.REJECTED
            if run.verdict.outcome is Outcome.INVALID:
                del known[mutant]
    return found


def blame_instruments(mutant: Mutant, schedule: str, worst: Difference) -> Diagnosis:
    """Explains a miss of a fault that showed only with poison, guard bands or another schedule."""
    if mutant.needs == SECOND_STREAM or schedule != "ordinary":
        aspect = Aspect.STREAMS if mutant.needs == SECOND_STREAM else Aspect.WARPS
        return Diagnosis(Cause.SCHEDULE, aspect, worst.function)
    return replace(blame_memory(worst.symptom), subject=worst.function)


def _diagnose(worst: Difference, rejections: Mapping[Corruption, bool]) -> Diagnosis:
    """Raises KeyError with the next experiment, if those that have been run do not settle the cause."""
    is_value = worst.symptom in (None, Symptom.NON_FINITE)
    subject = f"{worst.output} of {worst.function}" if is_value else worst.function
    cause = blame_comparison(rejections.__getitem__, worst.symptom or Symptom.WRONG_VALUES, subject)
    return replace(cause, subject=subject)


def _experiment(
    maker: TrialMaker, mutant: Mutant, wrong: Sequence[Difference], corruption: Corruption
) -> Trial:
    scopes, reaching = {difference.test for difference in wrong}, maker.baseline.reaching(mutant)
    tests = [test for test in reaching if not scopes.isdisjoint(test.scopes)] or reaching
    corrupted = tuple(sorted({(difference.call, difference.output) for difference in wrong}))
    recording = CompareAnswers(maker.folder, False, corruption=corruption, corrupted=corrupted)
    return maker.trial(mutant, tests=tuple(test.name for test in tests), recording=recording)
