"""Where things go in the charts, in percent of the width and height. The templates draw them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mutkern.files import Json


def share(part: float, whole: float) -> float:
    return round(min(100 * part / whole, 100), 2) if whole else 0.0


def on_log_scale(value: float, low: float, high: float) -> float:
    if not 0 < low < high:
        return 0.0
    return share(math.log(min(max(value, low), high)) - math.log(low), math.log(high) - math.log(low))


def on_tolerance_axis(tolerance: float) -> float:
    return on_log_scale(tolerance, 1e-9, 1.0)


def line(curve: Sequence[Json], key: str, whole: int) -> str:
    return " ".join(f"{on_tolerance_axis(p['tolerance'])},{100 - share(p[key], whole):.2f}" for p in curve)


def span(tensor: Json) -> tuple[float, float] | None:
    """The start and width of the values that were reached, within the legal ones."""
    low, high = tensor.get("low"), tensor.get("high")
    if low is None or high is None or low >= high or not tensor["reached"]:
        return None
    start, end = (max(0.0, share(value - low, high - low)) for value in tensor["reached"])
    return start, round(max(end - start, 0), 2)
