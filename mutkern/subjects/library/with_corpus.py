"""Gives the survivors that the tests' own calls leave undecided to the search of a declared problem."""

import collections
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mutkern.audit.checker import Verdict
from mutkern.audit.events import Outcome
from mutkern.audit.subject import Result
from mutkern.audit.trials import Run
from mutkern.model import FAULTS, Reason, Status
from mutkern.mutate.mutants import Mutant
from mutkern.witness.classify import classify
from mutkern.witness.state import Classification, ProblemState

_PROBES = 3
_OPEN = (Status.UNDECIDED, Status.LATENT, Status.FALSE_KILL)


def search_further(results: Sequence[Result], state: ProblemState) -> list[Result]:
    """Searches one problem for witnesses. It mutates the same files, so mutants are matched by edit."""
    counterparts = collections.defaultdict(list)  # one for each implementation
    for mutant in state.mutants:
        counterparts[_edit(mutant)].append(mutant)
    open_cases = [result.mutant for result in results if result.status in _OPEN]
    # A few known faults show whether the problem reaches a function at all.
    probes = collections.defaultdict(list)
    for result in results:
        if result.status in FAULTS:
            probes[_function(result.mutant)].append(result.mutant)
    wanted = {_function(r.mutant) for r in results if _has_same_code(r)}
    asked = open_cases + [mutant for function in sorted(wanted) for mutant in probes[function][:_PROBES]]
    examined = [counterpart for mutant in asked for counterpart in counterparts[_edit(mutant)]]
    classifications = collections.defaultdict(list)
    for classified in classify(state, examined):
        classifications[_edit(classified.mutant)].append(classified)
    every = (classified for group in classifications.values() for classified in group)
    reached = {_function(c.mutant) for c in every if c.status is Status.FAULT}
    found = {m: (classifications[_edit(m)], _function(m) in reached) for m in open_cases}
    return [
        _settle(result, *found[result.mutant]) if result.mutant in found else result for result in results
    ]


def _settle(result: Result, classifications: list[Classification], is_reached: bool) -> Result:
    mutant, by_status = result.mutant, {classified.status: classified for classified in classifications}
    if proof := by_status.get(Status.INVALID_CONTROL if mutant.benign else Status.FAULT):
        detail = f"it is wrong on a legal input of {proof.mutant.problem}"
        classified = replace(proof, mutant=mutant, detail=detail, code=result.classified.code)
        # No test has run on a mutant that none reaches, and so none has rejected it.
        return replace(result, classified=classified, run=result.run or Run(Verdict(Outcome.ACCEPTED)))
    is_same = by_status.keys() == {Status.EQUIVALENT} and is_reached and _has_same_code(result)
    statuses = (Status.ERROR, *[Status.EQUIVALENT] * is_same, Status.LATENT, Status.UNDECIDED)
    found = None if mutant.benign else next((by_status[s] for s in statuses if s in by_status), None)
    return result.classified_as(found.reason, found.detail, tried=found.tried) if found else result


def _has_same_code(result: Result) -> bool:
    return result.classified.reason is Reason.SAME_FOR_THESE_CALLS


def _path(mutant: Mutant) -> Path:
    return (mutant.program.folder / mutant.file).resolve()


def _edit(mutant: Mutant) -> tuple[Path, str, str]:
    return _path(mutant), mutant.rule, dict(mutant.program.sources)[mutant.file]


def _function(mutant: Mutant) -> tuple[Path, str]:
    return _path(mutant), mutant.function
