"""Gives the survivors that the tests' own calls leave undecided to the search of a declared problem."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mutkern.audit.run import Result
from mutkern.library.run import SAME_CODE
from mutkern.model import FAULTS
from mutkern.mutate.mutants import Mutant
from mutkern.witness.classify import classify
from mutkern.witness.state import Classification, ProblemState

_PROBES = 3


def search_further(results: Sequence[Result], state: ProblemState) -> list[Result]:
    """Each problem that is searched may settle some more."""
    counterparts = collections.defaultdict(list)  # one for each implementation
    for mutant in state.mutants:
        counterparts[_edit(mutant)].append(mutant)
    open_cases = [r.classified.mutant for r in results if r.status in ("undecided", "latent", "rejected")]
    # A few known faults show whether the problem reaches a function at all.
    probes = collections.defaultdict(list)
    for result in results:
        if result.status in FAULTS:
            probes[_function(result.classified.mutant)].append(result.classified.mutant)
    wanted = {_function(r.classified.mutant) for r in results if r.reason == SAME_CODE}
    asked = open_cases + [mutant for function in sorted(wanted) for mutant in probes[function][:_PROBES]]
    examined = [counterpart for mutant in asked for counterpart in counterparts[_edit(mutant)]]
    classifications = collections.defaultdict(list)
    for classified in classify(state, examined):
        classifications[_edit(classified.mutant)].append(classified)
    reached = {_function(s.mutant) for own in classifications.values() for s in own if s.status == "fault"}
    return [
        _settle(result, classifications[_edit(mutant)], _function(mutant) in reached)
        if mutant in open_cases
        else result
        for result in results
        for mutant in (result.classified.mutant,)
    ]


def _settle(result: Result, classifications: list[Classification], is_reached: bool) -> Result:
    mutant, by_status = (
        result.classified.mutant,
        {classified.status: classified for classified in classifications},
    )
    if proof := by_status.get("convicted" if mutant.benign else "fault"):
        reason = f"it is wrong on a legal input of {proof.mutant.problem}"
        return Result(replace(proof, mutant=mutant), "convicted" if mutant.benign else "missed", reason)
    if mutant.benign:
        return result
    if "error" in by_status:
        return replace(result, status="error", reason=by_status["error"].reason)
    if by_status.keys() == {"equivalent"} and is_reached and result.reason == SAME_CODE:
        return replace(result, status="equivalent", reason=by_status["equivalent"].reason)
    if searched := by_status.get("latent") or by_status.get("undecided"):
        classified = replace(result.classified, tried=searched.tried)
        return replace(result, classified=classified, status=searched.status, reason=searched.reason)
    return result


def _path(mutant: Mutant) -> Path:
    return (mutant.program.folder / mutant.file).resolve()


def _edit(mutant: Mutant) -> tuple[Path, str, str]:
    return _path(mutant), mutant.rule, dict(mutant.program.sources)[mutant.file]


def _function(mutant: Mutant) -> tuple[Path, str]:
    return _path(mutant), mutant.function
