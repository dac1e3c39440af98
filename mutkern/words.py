"""Formats numbers, lists and value patterns for messages and reports."""

import difflib
import re
from collections.abc import Collection, Iterable, Sequence

# A description of each pattern in corpus/patterns.py, to complete "the values are ...".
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

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_UNITS = {"days": 86400, "hours": 3600, "minutes": 60, "s": 1}


def rate(part: int, total: int) -> str:
    """Formats a percentage. Rounding never turns "all but one" into 100%, or "one" into 0%."""
    if total == 0:
        return "-"
    share = 100 * part / total
    return f"{min(max(share, 0.1), 99.9) if 0 < part < total else share:.1f}%"


def roughly(number: float) -> str:
    """Formats a number with two significant digits, such as 160 rather than 1.6e+02."""
    return f"{float(f'{number:.2g}'):g}"


def duration(seconds: float) -> str:
    """Formats a time with two significant digits, such as "3 minutes"."""
    unit, size = next((u, s) for u, s in _UNITS.items() if seconds >= 2 * s or s == 1)
    return f"{float(f'{seconds / size:.2g}'):,.0f} {unit}"


def timed(value: float | None, is_speed_up: bool = False) -> str:
    """Formats a timer's result, such as "203.1 us" or "1.02x"."""
    if value is None:
        return "-"
    if is_speed_up:
        return f"{value:.3g}x" if value < 100 else f"{value:.0f}x"
    if abs(value) >= 1e-3:
        return f"{1e3 * value:.4g} ms" if abs(value) < 1 else f"{value:.4g} s"
    return f"{1e6 * value:.{2 if abs(value) < 1e-6 else 1}f} us"


def same_code_as(name: str) -> str:
    return f"the same code as {name}"


def printable(text: str) -> str:
    """Replaces the characters that a terminal would act on, or that XML or UTF-8 cannot hold."""
    return _UNPRINTABLE.sub("\ufffd", text)


def require_known(what: str, given: Iterable[str], known: Collection[str]) -> None:
    """Raises ValueError for a name that is not known, and suggests the closest known one."""
    for name in sorted(set(given) - set(known)):
        close = difflib.get_close_matches(name, known, 1)
        hint = f"did you mean `{close[0]}`?" if close else f"there are: {', '.join(sorted(known)) or 'none'}"
        raise ValueError(f"unknown {what} `{name}`; {hint}")


def count(number: int, noun: str) -> str:
    """Formats a number with its noun, such as "1 fault" or "2 faults"."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def listed(items: Sequence[object], last: str = "and") -> str:
    """Joins items as in "a, b and c"."""
    words = [str(item) for item in items]
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else "".join(words)
