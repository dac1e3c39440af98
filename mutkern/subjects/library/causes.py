"""Finds by experiment why a library's tests passed although a variant was wrong in their own calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mutkern.audit.blame import Corruption, Diagnosis, blame_comparison
from mutkern.audit.checker import Trial
from mutkern.audit.events import Outcome
from mutkern.audit.trials import Difference, Trials
from mutkern.model import Symptom
from mutkern.mutate.mutants import Mutant
from mutkern.subjects.library.recording import CompareAnswers
from mutkern.subjects.library.trial_maker import TrialMaker


def blame_tests(
    misses: Mapping[Mutant, Sequence[Difference]], maker: TrialMaker, trials: Trials
) -> dict[Mutant, Diagnosis]:
    """Each experiment needs a process of its own, so the next one of every miss runs in one batch."""
    known: dict[Mutant, dict[Corruption, bool]] = {mutant: {} for mutant in misses}
    found = {}
    while known:
        due = {}
        for mutant in list(known):
            worst = misses[mutant][0]
            subject = (
                worst.function
                if worst.symptom not in (None, Symptom.NON_FINITE)
                else f"{worst.output} of {worst.function}"
            )
            try:
                cause = blame_comparison(
                    known[mutant].__getitem__, worst.symptom or Symptom.WRONG_VALUES, subject, False, 0
                )
                found[mutant] = replace(cause, subject=subject)
                del known[mutant]
            except KeyError as unknown:
                due[mutant] = unknown.args[0]
        experiments = [_experiment(maker, mutant, misses[mutant], due[mutant]) for mutant in due]
        for mutant, run in zip(due, trials.run("Explaining misses", experiments), strict=True):
            known[mutant][due[mutant]] = run.verdict.outcome is Outcome.REJECTED
            if run.verdict.outcome is Outcome.INVALID:
                del known[mutant]
    return found


def _experiment(
    maker: TrialMaker, mutant: Mutant, wrong: Sequence[Difference], corruption: Corruption
) -> Trial:
    scopes, reaching = {difference.test for difference in wrong}, maker.baseline.reaching(mutant)
    tests = [test for test in reaching if not scopes.isdisjoint(test.scopes)] or reaching
    corrupted = tuple(sorted({(difference.call, difference.output) for difference in wrong}))
    recording = CompareAnswers(maker.folder, False, corruption=corruption, corrupted=corrupted)
    return maker.trial(mutant, tests=tuple(test.name for test in tests), recording=recording)
