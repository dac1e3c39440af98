"""Groups the misses of a report by their cause and their remedy."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec import structs

from mutkern.model import OBSERVED, SEVERE, UNBOUNDED, Aspect, Cause
from mutkern.report import false_kills, remedies
from mutkern.report.schema import Entry, Finding, Head, Remedy, Report, Window
from mutkern.report.tolerance import loosest_assertion
from mutkern.report.variations import is_explained_by_variation, variation_findings
from mutkern.report.weaknesses import FIXED, between, weakness

# A tolerance for all inputs must also pass the audit's own controls, with this much room.
_LEAST_GAP = 4.0
# For these, the usual advice comes before the tried comparison.
_ALSO_ADVISED = (Aspect.WHOLE, Aspect.LEFTOVERS, Aspect.PATCHES)


class _Key(NamedTuple):
    """What the misses of one finding have in common. An empty string stands for any."""

    cause: Cause
    subject: str
    problem: str
    remedy: str  # the tried one, without its errors
    aspect: Aspect  # only if the advice depends on it


def findings(faults: Sequence[Entry], head: Head, windows: Sequence[Window]) -> list[Finding]:
    """Returns the findings with tried remedies first, and among those the one with the most severe faults."""
    by_problem, groups = {window.problem: window for window in windows}, collections.defaultdict(list)
    for fault in faults:
        if fault.cause and fault.explanation and not is_explained_by_variation(fault):
            groups[_key(fault, fault.cause, head, by_problem.get(fault.problem))].append(fault)

    def rank(key: _Key) -> tuple[object, ...]:
        severe = sum((miss.severity or 0) > SEVERE for miss in groups[key])
        return not _is_tried(key), -severe, -len(groups[key]), key

    found = [
        _finding(key, groups[key], head, by_problem.get(key.problem)) for key in sorted(groups, key=rank)
    ]
    varied = variation_findings(faults, head)
    return sorted([*varied, *found], key=lambda finding: not finding.tried)


def advised_tolerance(part: Report, window: Window) -> float | None:
    """Returns the tolerance that the findings advise for the checker's own inputs of one problem."""
    if assertion := loosest_assertion(part):
        return max(assertion.tolerances.values()) * (assertion.factor or 1)
    entries = {entry.id: entry for entry in part.entries if not entry.variation}
    for finding in part.findings:
        if (finding.cause, finding.aspect) == (Cause.TOLERANCE, Aspect.SIZE):
            details = [entries[id].explanation for id in finding.mutants if id in entries]
            if finding.tried and (tried := [detail.remedy for detail in details if detail and detail.remedy]):
                return remedies.tolerance(tried, _least_noise(tried[0], window))
            return _middle(window) if window.exists and details else None
    for kills in part.false_kill_findings or ():
        if kills.cause in false_kills.TOO_TIGHT:
            return false_kills.loosened([entries[id] for id in kills.controls if id in entries], [window])
    return None


def _middle(window: Window) -> float:
    return math.sqrt(max(window.low * window.high, 0)) or window.high / 8


def _is_tried(key: _Key) -> bool:
    return bool(key.remedy) or key.aspect in OBSERVED


def _aspect(miss: Entry) -> Aspect:
    aspect = miss.explanation.aspect if miss.explanation and miss.cause is not Cause.CHANCE else Aspect.NONE
    return Aspect.PATTERN if aspect is Aspect.SMALL else aspect


def _least_noise(remedy: Remedy, window: Window | None) -> float:
    is_for_all = not (remedy.input or remedy.is_witness)
    return window.low if window and is_for_all and window.low < UNBOUNDED else 0.0


def _key(miss: Entry, cause: Cause, head: Head, window: Window | None) -> _Key:
    assert miss.explanation
    aspect, remedy, subject = _aspect(miss), miss.explanation.remedy, miss.explanation.subject or ""
    is_general = (cause, aspect) in FIXED and not subject
    subject = "" if cause is Cause.LAYOUT else subject
    if not remedy or (remedy.error or UNBOUNDED) <= _LEAST_GAP * _least_noise(remedy, window):
        return _Key(cause, subject, "" if is_general else miss.problem, "", aspect)
    is_general &= head.has_several_problems and not (remedy.input or remedy.is_witness)
    is_general &= (remedy.error or UNBOUNDED) >= UNBOUNDED
    change = structs.replace(remedy, error=remedy.error and 1.0, noise=None)
    text = msgspec.json.encode([change, remedy.is_witness and miss.witness], order="sorted").decode()
    aspect = aspect if aspect in _ALSO_ADVISED else Aspect.NONE
    return _Key(cause, subject, "" if is_general else miss.problem, text, aspect)


def _finding(key: _Key, misses: list[Entry], head: Head, window: Window | None) -> Finding:
    aspects = [aspect for aspect, _ in collections.Counter(map(_aspect, misses)).most_common()]
    parts = {aspect: [miss for miss in misses if _aspect(miss) is aspect] for aspect in aspects}
    return Finding(
        problem=key.problem or None,
        cause=key.cause,
        aspect=aspects[0] or None,
        subject=key.subject or None,
        faults=len(misses),
        text=" ".join(weakness(key.cause, a, key.subject, part, head, window) for a, part in parts.items()),
        remedy=_remedy(key, misses, window) if key.remedy else _advice(key, misses, head, window),
        tried=_is_tried(key),
        mutants=[miss.id for miss in misses],
    )


def _remedy(key: _Key, misses: list[Entry], window: Window | None) -> str:
    details = [miss.explanation for miss in misses if miss.explanation]
    tried = [detail.remedy for detail in details if detail.remedy]
    axes = [detail.needs for detail in details if detail.aspect is Aspect.CONSTANT]
    is_drawn = any(edit.tensor == key.subject and edit.low != edit.high for edit in tried[0].values)
    purpose = f", so that {key.subject} differs {between(axes[0])}" if axes and is_drawn else ""
    sentences = [FIXED[key.cause, key.aspect][1]] if key.aspect else []
    sentences += remedies.change(tried[0], misses[0].id, purpose)
    return " ".join([*sentences, remedies.comparison(tried, _least_noise(tried[0], window))])


def _advice(key: _Key, misses: list[Entry], head: Head, window: Window | None) -> str:
    """What usually helps with such misses."""
    if (key.cause, key.aspect) in FIXED:
        earlier = (miss.explanation.needs for miss in misses if miss.explanation)
        calls = 1 + max((number for number in earlier if isinstance(number, int)), default=0)
        return FIXED[key.cause, key.aspect][1].format(calls=calls)
    if key.cause is not Cause.TOLERANCE:
        return f"`mutkern replay {misses[0].id}` shows an input that exposes the first."
    if window is None:
        return "Tighten it. `mutkern init` and `mutkern suite` calibrate a tolerance."
    if window.exists:
        return f"Compare with {head.reference} at rtol = atol = {_middle(window):.1e}."
    return (
        "No single value of rtol = atol separates these faults from the correct variants. Scale the "
        "tolerance by each output's magnitude and allow for its rounding, as `mutkern suite` does."
    )
