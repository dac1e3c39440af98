"""The tolerance curve: what other tolerances would have made of the outputs that a checker saw."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from mutkern.model import UNBOUNDED, Aspect, Cause, Rejection, Status, Symptom, by_problem
from mutkern.report.schema import Assertion, Entry, Original, Point, Report, Tolerance, Window

_TOLERANCES = [float(f"{digit}e{power}") for power in range(-9, 0) for digit in (1, 3)] + [1.0]


def curve(originals: Sequence[Original], faults: Sequence[Entry], controls: Sequence[Entry]) -> Tolerance:
    """Computes the curve from the `error` of each entry, so that a merge can compute it again."""
    wrong, right = errors(faults), errors(controls)
    points = [
        Point(tolerance=t, detected=sum(e > t for e in wrong), false_kills=sum(e > t for e in right))
        for t in _TOLERANCES
    ]
    own_originals, own_controls, own_faults = by_problem(originals), by_problem(controls), by_problem(faults)
    windows = (_window(p, [*own, *own_controls[p]], own_faults[p]) for p, own in own_originals.items())
    return Tolerance(faults=len(wrong), controls=len(right), curve=points, windows=[w for w in windows if w])


def parts(report: Report) -> Iterator[tuple[Window, Report]]:
    """Yields each window, and the report with only the originals, entries and findings of its problem."""
    names = ("originals", "mutants", "controls", "excluded_controls", "findings", "false_kill_findings")
    groups = {name: by_problem(getattr(report, name) or ()) for name in names}
    for window in report.tolerance.windows if report.tolerance else ():
        yield window, replace(report, **{name: groups[name][window.problem] for name in names})


def errors(entries: Iterable[Entry | Original]) -> list[float]:
    """Returns the errors that were measured. A variant that crashed, for example, has none."""
    return [entry.error for entry in entries if isinstance(entry.error, int | float)]


class Present(NamedTuple):
    """Bounds on a checker's own tolerance, from its verdicts. They are equal if its assertion is known."""

    accepted: float  # the largest error that it let through
    rejected: float | None  # the next larger error that its comparison rejected

    def __str__(self) -> str:
        if self.rejected == self.accepted:
            return f"{self.accepted:.1e}"
        if self.rejected is None:
            return f"{self.accepted:.1e} or more"
        return (
            f"{self.accepted:.1e} to {self.rejected:.1e}" if self.accepted else f"below {self.rejected:.1e}"
        )


def loosest_assertion(part: Report) -> Assertion | None:
    """Returns the comparison in a library's tests that hides the most faults with its tolerance alone.

    Its `factor` is the factor that detects all of them. `part` is one of `parts`.
    """
    groups = collections.defaultdict(list)
    for mutant in part.mutants:
        found = mutant.variation.assertion if mutant.variation and not mutant.variation.changes else None
        if found and (found.factor or 1) < 1 and any(found.tolerances.values()):
            groups[found.file, found.line, *found.tolerances.values()].append(found)
    largest: list[Assertion] = max(groups.values(), key=len, default=[])
    return min(largest, key=lambda found: found.factor or 1, default=None)


def present(part: Report) -> Present | None:
    """Only misses of the tolerance count as accepted. An output that is never compared says nothing of it."""
    if assertion := loosest_assertion(part):
        return Present(*[max(assertion.tolerances.values())] * 2)
    own = part.entries
    every: list[Entry | Original] = [*part.originals, *own]
    correct = [entry for entry in every if entry.status is Status.ACCEPTED]
    loose = [
        e for e in own if e.cause is Cause.TOLERANCE and e.explanation and e.explanation.aspect is Aspect.SIZE
    ]
    accepted = max((error for error in errors(correct) + errors(loose) if error < UNBOUNDED), default=0.0)
    if loose and part.tests and accepted:  # a rejection may be by another test, with a tighter tolerance
        return Present(accepted, None)
    compared = errors(entry for entry in own if entry.how is Rejection.CHECK)
    rejected = min((error for error in compared if accepted < error < UNBOUNDED), default=None)
    return Present(accepted, rejected) if accepted or rejected else None


def _window(problem: str, correct: Sequence[Entry | Original], faults: Sequence[Entry]) -> Window | None:
    """Finds the gap between the worst correct variant and the mildest fault that the inputs expose."""
    right = errors(correct)
    wrong = errors(fault for fault in faults if fault.exposed is Symptom.WRONG_VALUES)
    if not right:
        return None
    low, high = max(right), min(wrong, default=UNBOUNDED)
    overlap = sum(error <= low for error in wrong)
    return Window(problem=problem, low=low, high=high, exists=low < high, overlap=overlap)
