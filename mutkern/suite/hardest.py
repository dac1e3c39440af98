"""Finds the faults that no other subsumes: one does if every input that detects it detects the other too."""

from __future__ import annotations

from collections.abc import Sequence

from mutkern.corpus.recipe import Recipe
from mutkern.suite.fit import Fit
from mutkern.witness.state import Classification

Kills = frozenset[Recipe]

_NEW_ROWS, _QUICKEST = 4, 12


def hardest(fit: Fit, faults: Sequence[Classification]) -> set[str]:
    """Their ids, judged on the suite's inputs and the quickest candidates. Those that none detects count.

    The likeliest should come first. A row is measured only as far as it takes to find a smaller one in it.
    """
    cases = list(dict.fromkeys([*fit.chosen, *sorted(fit.usable.values(), key=fit.noise.steps)[:_QUICKEST]]))
    rows: dict[str, Kills] = {}
    open_cases, tried = list(faults), set[Kills]()
    while open_cases:
        batch, open_cases = open_cases[:_NEW_ROWS], open_cases[_NEW_ROWS:]
        fit.matrix.fill("Finding the hardest faults", {fault.mutant.program: cases for fault in batch})
        rows |= {f.mutant.id: frozenset(case for case in cases if fit.kills(case, f)) for f in batch}
        for row in sorted(_minimal(set(rows.values())) - tried, key=len):
            tried.add(row)
            subsumed = {fault.mutant.id for fault in _containing(fit, open_cases, row, cases)}
            open_cases = [fault for fault in open_cases if fault.mutant.id not in subsumed]
    minimal = _minimal(set(rows.values()))
    return {name for name, row in rows.items() if not row or row in minimal}


def _minimal(rows: set[Kills]) -> set[Kills]:
    return {row for row in rows if row and not any(other and other < row for other in rows)}


def _containing(
    fit: Fit, faults: Sequence[Classification], row: Kills, cases: list[Recipe]
) -> list[Classification]:
    """Those that every case of the row detects, and at least one more."""
    own, others = [case for case in cases if case in row], [case for case in cases if case not in row]
    own.sort(key=fit.noise.steps)
    for part in (own[:1], own[1:]):
        fit.matrix.fill("Finding the hardest faults", {fault.mutant.program: part for fault in faults})
        faults = [fault for fault in faults if all(fit.kills(case, fault) for case in part)]
    fit.try_on(faults, others)
    return [fault for fault in faults if any(fit.kills(case, fault) for case in others)]
