"""Computes positions in the page's charts, in percent of the width or height. The templates draw them."""

import math

from msgspec import UNSET

from mutkern.report.schema import TensorCoverage


def share(part: float, whole: float) -> float:
    return round(min(100 * part / whole, 100), 2) if whole else 0.0


def on_log_scale(value: float, low: float, high: float) -> float:
    if not 0 < low < high:
        return 0.0
    return share(math.log(min(max(value, low), high)) - math.log(low), math.log(high) - math.log(low))


def span(tensor: TensorCoverage) -> tuple[float, float] | None:
    """Returns the start and the width of the values that were reached, in percent of the legal range."""
    low, high = tensor.low, tensor.high
    if low is UNSET or high is UNSET or low >= high or not tensor.reached:
        return None
    start, end = (max(0.0, share(value - low, high - low)) for value in tensor.reached)
    return start, round(max(end - start, 0), 2)
