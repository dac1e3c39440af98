"""Finds the faults that no other subsumes: one does if every input that detects it detects the other too."""

from __future__ import annotations

from collections.abc import Sequence

from mutkern.suite.cover import Row
from mutkern.suite.fit import Fit
from mutkern.witness.survey import Standing

_NEW_ROWS = 4


def hardest(fit: Fit, faults: Sequence[Standing]) -> dict[str, Row]:
    """By id, with the candidates that detect each. Those that none detects are among them.

    The likeliest should come first. A row is measured only as far as it takes to find a smaller one in it.
    """
    rows: dict[str, Row] = {}
    open_cases, tried = list(faults), set[Row]()
    while open_cases:
        batch, open_cases = open_cases[:_NEW_ROWS], open_cases[_NEW_ROWS:]
        rows |= zip(
            (fault.mutant.id for fault in batch), fit.rows(batch, "Finding the hardest faults"), strict=True
        )
        for row in sorted(_minimal(set(rows.values())) - tried, key=lambda row: (len(row), sorted(row))):
            tried.add(row)
            subsumed = {fault.mutant.id for fault in _containing(fit, open_cases, row)}
            open_cases = [fault for fault in open_cases if fault.mutant.id not in subsumed]
    minimal = _minimal(set(rows.values()))
    return {name: row for name, row in rows.items() if not row or row in minimal}


def _minimal(rows: set[Row]) -> set[Row]:
    return {row for row in rows if row and not any(other and other < row for other in rows)}


def _containing(fit: Fit, faults: Sequence[Standing], row: Row) -> list[Standing]:
    """Those that every case of the row detects, and at least one more."""
    for column in sorted(row):
        fit.try_on(faults, [fit.cases[column]])
        faults = [fault for fault in faults if fit.kills(fit.cases[column], fault)]
    others = [case for i, case in enumerate(fit.cases) if i not in row and fit.noise.is_usable(case)]
    fit.try_on(faults, others)
    return [fault for fault in faults if any(fit.kills(case, fault) for case in others)]
