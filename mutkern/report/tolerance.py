"""What other tolerances would make of the answers that a checker got."""

from __future__ import annotations

from collections.abc import Sequence

from mutkern.files import Json
from mutkern.model import UNBOUNDED

_TOLERANCES = [float(f"{digit}e{power}") for power in range(-9, 0) for digit in (1, 3)] + [1.0]


def curve(originals: Sequence[Json], faults: Sequence[Json], controls: Sequence[Json]) -> Json:
    """From the `error` of report entries alone."""
    wrong, right = ([e["error"] for e in entries if e["error"] is not None] for entries in (faults, controls))
    points = [
        {"tolerance": t, "detected": sum(e > t for e in wrong), "false_kills": sum(e > t for e in right)}
        for t in _TOLERANCES
    ]
    problems = dict.fromkeys(original["problem"] for original in originals)
    windows = [_window(problem, [*originals, *controls], faults) for problem in problems]
    return {
        "faults": len(wrong),
        "controls": len(right),
        "curve": points,
        "windows": [w for w in windows if w],
    }


def _window(problem: str, correct: Sequence[Json], faults: Sequence[Json]) -> Json | None:
    """Between the worst correct variant and the mildest fault that the checker's inputs expose."""
    right = [e["error"] for e in correct if e["problem"] == problem and e["error"] is not None]
    wrong = [e["error"] for e in faults if e["problem"] == problem and e["exposed"] == "wrong-values"]
    wrong = [error for error in wrong if error is not None]
    if not right:
        return None
    low, high = max(right), min(wrong, default=UNBOUNDED)
    return {
        "problem": problem,
        "low": low,
        "high": high,
        "exists": low < high,
        "overlap": sum(e <= low for e in wrong),
    }
