"""Gives the survivors that the tests' own calls leave undecided to the search of a declared problem."""

import collections
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mutkern.audit.checker import Verdict
from mutkern.audit.events import Outcome
from mutkern.audit.subject import Result
from mutkern.audit.trials import Run
from mutkern.model import Status
from mutkern.mutate.mutants import Mutant
from mutkern.witness.classify import classify
from mutkern.witness.state import Classification, ProblemState

_OPEN = (Status.UNDECIDED, Status.LATENT, Status.FALSE_KILL)


def search_further(results: Sequence[Result], state: ProblemState) -> list[Result]:
    """Searches one problem for witnesses. It mutates the same files, so mutants are matched by edit."""
    counterparts = collections.defaultdict(list)  # one for each implementation
    for mutant in state.mutants:
        counterparts[_edit(mutant)].append(mutant)
    open_cases = [result.mutant for result in results if result.status in _OPEN]
    examined = [counterpart for mutant in open_cases for counterpart in counterparts[_edit(mutant)]]
    classifications = collections.defaultdict(list)
    for classified in classify(state, examined):
        classifications[_edit(classified.mutant)].append(classified)
    found = {mutant: classifications[_edit(mutant)] for mutant in open_cases}
    return [_settle(result, found[result.mutant]) if result.mutant in found else result for result in results]


def _settle(result: Result, classifications: list[Classification]) -> Result:
    mutant, by_status = result.mutant, {classified.status: classified for classified in classifications}
    if proof := by_status.get(Status.INVALID_CONTROL if mutant.benign else Status.FAULT):
        detail = f"it is wrong on a legal input of {proof.mutant.problem}"
        classified = replace(proof, mutant=mutant, detail=detail, code=result.classified.code)
        # No test has run on a mutant that none reaches, and so none has rejected it.
        return replace(result, classified=classified, run=result.run or Run(Verdict(Outcome.ACCEPTED)))
    # What is equivalent in the problem stays undecided: the problem may fix a flag that the library does not.
    statuses = (Status.ERROR, Status.LATENT, Status.UNDECIDED)
    found = None if mutant.benign else next((by_status[s] for s in statuses if s in by_status), None)
    return result.classified_as(found.reason, found.detail, tried=found.tried) if found else result


def _edit(mutant: Mutant) -> tuple[Path, str, str]:
    path = (mutant.program.folder / mutant.file).resolve()
    return path, mutant.rule, dict(mutant.program.sources)[mutant.file]
