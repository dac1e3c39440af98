"""The tolerance curve: what other tolerances would have made of the outputs that a checker saw."""

from collections.abc import Iterable, Sequence

from mutkern.model import UNBOUNDED, Symptom
from mutkern.report.schema import Entry, Original, Point, Tolerance, Window

_TOLERANCES = [float(f"{digit}e{power}") for power in range(-9, 0) for digit in (1, 3)] + [1.0]


def curve(originals: Sequence[Original], faults: Sequence[Entry], controls: Sequence[Entry]) -> Tolerance:
    """Computes the curve from the `error` of each entry, so that a merge can compute it again."""
    wrong, right = errors(faults), errors(controls)
    points = [
        Point(tolerance=t, detected=sum(e > t for e in wrong), false_kills=sum(e > t for e in right))
        for t in _TOLERANCES
    ]
    problems = dict.fromkeys(original.problem for original in originals)
    windows = (_window(problem, [*originals, *controls], faults) for problem in problems)
    return Tolerance(faults=len(wrong), controls=len(right), curve=points, windows=[w for w in windows if w])


def errors(entries: Iterable[Entry | Original]) -> list[float]:
    """Returns the errors that were measured. A variant that crashed, for example, has none."""
    return [entry.error for entry in entries if isinstance(entry.error, int | float)]


def _window(problem: str, correct: Sequence[Entry | Original], faults: Sequence[Entry]) -> Window | None:
    """Finds the gap between the worst correct variant and the mildest fault that the inputs expose."""
    right = errors(entry for entry in correct if entry.problem == problem)
    wrong = errors(f for f in faults if f.problem == problem and f.exposed is Symptom.WRONG_VALUES)
    if not right:
        return None
    low, high = max(right), min(wrong, default=UNBOUNDED)
    overlap = sum(error <= low for error in wrong)
    return Window(problem=problem, low=low, high=high, exists=low < high, overlap=overlap)
