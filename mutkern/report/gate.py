"""Holds a report to thresholds."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from fractions import Fraction

from mutkern.errors import MutkernError
from mutkern.files import Json
from mutkern.model import FAMILIES
from mutkern.report import scores
from mutkern.words import count, rate

Thresholds = float | Mapping[str, float] | None  # in percent, overall or by family
ALL = "all"


def by_family(name: str, thresholds: Thresholds) -> dict[str, float]:
    table = (
        dict(thresholds)
        if isinstance(thresholds, Mapping)
        else {}
        if thresholds is None
        else {ALL: thresholds}
    )
    for family, percent in table.items():
        if family not in (ALL, *FAMILIES):
            raise MutkernError(f"{name}: there is no family {family!r}; there are: {', '.join(FAMILIES)}")
        if not (isinstance(percent, int | float) and 0 <= percent <= 100):
            raise MutkernError(f"{name} must be a percentage from 0 to 100, not {percent!r}")
    return table


def is_only_changed_lines(report: Json) -> bool:
    return bool(report.get("since")) and not report["since"]["everything"]


def shortfalls(
    report: Json, min_detection: dict[str, float], max_false_kills: dict[str, float]
) -> Iterator[tuple[bool, str]]:
    """Each with whether it fails the gate. A library's undecided survivors count against it."""
    rows = collections.defaultdict(collections.Counter[str], scores.rows(report))
    # A change need not touch a line with a fault or a control. A whole corpus must have some.
    may_be_empty = is_only_changed_lines(report)
    is_asked_for = "sync" in (*report["settings"]["family"], *min_detection)
    is_estimate = report["environment"]["simulated"] and rows["sync"]["faults"] and not is_asked_for
    for family, least in min_detection.items():
        own, aside = rows[family], ""
        if 0 < least <= 1:
            yield False, f"thresholds are percentages: {least:g} asks for {least:g}%, not {100 * least:g}%"
        if family == ALL and is_estimate:
            own, aside = own - rows["sync"], ", without the simulated sync family"
        detected, faults = own["detected"], own["faults"] + own["undecided"]
        if not faults:
            yield not may_be_empty, f"there are no faults{_in(family)} to measure detection on{aside}"
        elif Fraction(100 * detected, faults) < Fraction(str(least)):
            found = f"{rate(detected, faults)} ({detected} of {faults}{aside})"
            yield True, f"detection{_in(family)} is {found}, below {least:g}%"
    for family, most in max_false_kills.items():
        kills, controls = rows[family]["false_kills"], rows[family]["controls"]
        if not controls:
            yield not may_be_empty, f"there are no controls{_in(family)} to measure false kills on"
        elif Fraction(100 * kills, controls) > Fraction(str(most)):
            found = f"{rate(kills, controls)} ({kills} of {controls})"
            yield True, f"false kills{_in(family)} are {found}, above {most:g}%"


def evasions(report: Json) -> Iterator[tuple[bool, str]]:
    """Correct implementations that the checker ducks. Their faults go unjudged, which may raise its rate."""
    own = report if "checkers" in report else scores.evasions(report)
    unjudged = own.get("unjudged", {})
    for reason, number in unjudged.items():
        yield True, f"{reason}, which leaves {count(number, 'fault')} unjudged"
    for file in () if unjudged else own["rejected_originals"]:
        yield True, f"the checker rejects the correct {file}"


def _in(family: str) -> str:
    return "" if family == ALL else f" in {family}"
