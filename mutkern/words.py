"""Numbers, lists and patterns as words."""

from __future__ import annotations

from collections.abc import Sequence

# How to say that a tensor has each pattern.
VALUES = {
    "uniform": "spread over the whole range",
    "bell": "bell-shaped",
    "magnitudes": "of many magnitudes",
    "positive": "of one sign",
    "negative": "of one sign",
    "extreme": "all at the end of the range",
    "negative-extreme": "all at the end of the range",
    "least": "all at or nearest zero",
    "signs": "at both ends of the range",
    "sparse": "mostly zero",
    "offset": "with a large mean and a small spread",
    "ties": "nearly tied",
    "cancelling": "cancelling",
    "bands": "extreme in bands",
    "spike": "with one extreme slice",
    "channels": "extreme in some channels",
    "repeat": "repeating",
    "gaps": "lowest for a whole tile",
    "ramp": "rising slowly",
    "comb": "large in one lane",
}


def rate(part: int, total: int) -> str:
    """Rounding never turns "all but one" into 100% or "one" into 0%."""
    if total == 0:
        return "-"
    share = 100 * part / total
    return f"{min(max(share, 0.1), 99.9) if 0 < part < total else share:.1f}%"


def roughly(number: float) -> str:
    """To two digits, without an exponent for 160."""
    return f"{float(f'{number:.2g}'):g}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def listed(items: Sequence[object], last: str = "and") -> str:
    words = [str(item) for item in items]
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else "".join(words)
