"""Lays out the chart of the tolerance curve. Positions are in percent of its width and height."""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

from mutkern.model import FAULTS
from mutkern.report import findings, tolerance
from mutkern.report.formats.charts import on_log_scale, share
from mutkern.report.schema import Report, Window

_USUAL_POWER, _LEAST_POWER, _MOST_TICKS = -9, -18, 5


class Mark(NamedTuple):
    """A tolerance, or a range of them, that the chart points out."""

    kind: str
    label: str
    start: float
    width: float = 0.0


class Chart(NamedTuple):
    """The points of both lines are ready for an SVG polyline."""

    detected: str
    false_kills: str
    window: Mark | None
    marks: list[Mark]
    ticks: list[Mark]


def chart(report: Report, window: Window | None) -> Chart:
    """Lays out the curve of a whole report, or that of one of its `tolerance.parts` with its window."""
    wrong = tolerance.errors(entry for entry in report.mutants if entry.status in FAULTS)
    right = tolerance.errors(report.controls)
    power = _USUAL_POWER
    if window and window.low > 0:  # kernels in float64 have far smaller errors
        power = max(min(power, math.floor(math.log10(window.low)) - 1), _LEAST_POWER)

    def mark(kind: str, label: str, low: float, high: float = 0.0) -> Mark:
        start, end = (on_log_scale(value, 10.0**power, 1.0) for value in (low, max(low, high)))
        return Mark(kind, label, start, round(end - start, 2))

    marks = []
    if window and (present := tolerance.present(report)):
        marks.append(mark("present", f"now: {present}", present.accepted, present.rejected or 1.0))
    if window and (advised := findings.advised_tolerance(report, window)):
        marks.append(mark("advised", f"advised: {advised:.1e}", advised))
    step = math.ceil(-power / _MOST_TICKS)
    return Chart(
        detected=_steps(wrong, 10.0**power),
        false_kills=_steps(right, 10.0**power),
        window=mark("window", "", window.low, window.high) if window and window.exists else None,
        marks=marks,
        ticks=[mark("tick", f"1e{p}", 10.0**p) for p in range(-step, power, -step)],
    )


def _steps(errors: Sequence[float], least: float) -> str:
    """The share of errors above each tolerance. It falls in steps: a slope would show wrong values."""
    if not errors:
        return ""
    ordered = sorted(errors)

    def height(limit: float) -> float:
        return round(share(bisect.bisect_right(ordered, limit), len(ordered)), 1)

    falls = {on_log_scale(error, least, 1.0): error for error in ordered if least < error <= 1}
    points = [(0.0, height(least))]
    for x, error in falls.items():
        if (y := height(error)) != points[-1][1] or y == 100:
            points += [(x, points[-1][1]), (x, y)]
    return " ".join(f"{x:g},{y:g}" for x, y in [*points, (100, points[-1][1])])
