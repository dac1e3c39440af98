"""Finds the hardest faults, which are those that no other fault subsumes.

Fault A subsumes fault B if the inputs that detect A are a strict subset of those that detect B.
"""

from collections.abc import Sequence

from mutkern.corpus.recipe import Recipe
from mutkern.suite.fit import Fit
from mutkern.witness.state import Classification

Kills = frozenset[Recipe]

_NEW_ROWS, _QUICKEST = 4, 12


def hardest(fit: Fit, faults: Sequence[Classification]) -> set[str]:
    """Returns the ids of the hardest faults, judged on the suite's inputs and the quickest candidates.

    A fault that none of them detects is among the hardest. It is fastest to pass the likeliest faults first,
    because a row is measured only until it is known to contain a smaller one.
    """
    cases = list(dict.fromkeys([*fit.chosen, *sorted(fit.usable.values(), key=fit.noise.steps)[:_QUICKEST]]))
    rows: dict[str, Kills] = {}
    pending, tried = list(faults), set[Kills]()
    while pending:
        batch, pending = pending[:_NEW_ROWS], pending[_NEW_ROWS:]
        fit.matrix.fill("Finding the hardest faults", {fault.mutant.program: cases for fault in batch})
        rows |= {f.mutant.id: frozenset(case for case in cases if fit.kills(case, f)) for f in batch}
        for row in sorted(_minimal(set(rows.values())) - tried, key=len):
            tried.add(row)
            subsumed = {fault.mutant.id for fault in _containing(fit, pending, row, cases)}
            pending = [fault for fault in pending if fault.mutant.id not in subsumed]
    minimal = _minimal(set(rows.values()))
    return {name for name, row in rows.items() if not row or row in minimal}


def _minimal(rows: set[Kills]) -> set[Kills]:
    return {row for row in rows if row and not any(other and other < row for other in rows)}


def _containing(
    fit: Fit, faults: Sequence[Classification], row: Kills, cases: list[Recipe]
) -> list[Classification]:
    """Returns the faults that every input of the row detects, and at least one other input too."""
    inside = sorted((case for case in cases if case in row), key=fit.noise.steps)
    others = [case for case in cases if case not in row]
    for part in (inside[:1], inside[1:]):
        fit.matrix.fill("Finding the hardest faults", {fault.mutant.program: part for fault in faults})
        faults = [fault for fault in faults if all(fit.kills(case, fault) for case in part)]
    fit.try_on(faults, others)
    return [fault for fault in faults if any(fit.kills(case, fault) for case in others)]
