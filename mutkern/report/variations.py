"""Explains a library's misses in the terms of its tests, from the variations that showed them."""

import collections
import re
from collections.abc import Sequence

from mutkern.model import OBSERVED, SEVERE, Cause, ChangeKind
from mutkern.report.schema import Assertion, Entry, Finding, Head, Suspect, TestChange, TestWitness, Variation
from mutkern.words import listed

_MOST_LISTED = 5
_NOT_OF_A_COMPARISON = (Cause.MEMORY, Cause.SCHEDULE, Cause.CHANCE, Cause.OTHER)


def variation_findings(misses: Sequence[Entry], head: Head) -> list[Finding]:
    """Groups the misses that have a variation by the change that shows them."""
    groups = collections.defaultdict(list)
    for miss in misses:
        if (witness := miss.variation) and is_explained_by_variation(miss):
            groups[_key(witness)].append((miss, witness))
    ranked = sorted(
        groups.items(), key=lambda pair: (-sum((m.severity or 0) > SEVERE for m, _ in pair[1]), -len(pair[1]))
    )
    return [_finding([miss for miss, _ in own], [witness for _, witness in own], head) for _, own in ranked]


def is_detected(witness: TestWitness) -> bool:
    return witness.fails or bool(witness.assertion and witness.assertion.factor)


def is_explained_by_variation(miss: Entry) -> bool:
    """If the variation passes too, a cause such as unused memory says more than the comparison does."""
    witness = miss.variation
    is_known = miss.cause in _NOT_OF_A_COMPARISON or (
        miss.explanation and miss.explanation.aspect in OBSERVED
    )
    return bool(witness and miss.cause and (is_detected(witness) or not is_known))


def _key(witness: TestWitness) -> tuple[object, ...]:
    change, assertion = witness.changes[-1] if witness.changes else None, witness.assertion
    function = witness.test.partition("[")[0]
    if not is_detected(witness):
        return function, bool(assertion), bool(assertion and assertion.compares_itself)
    place = (
        (change.kind, _gap(change))
        if change
        else (assertion and (assertion.line, *assertion.tolerances.values()),)
    )
    return function, *place, "detected"


def _finding(misses: Sequence[Entry], witnesses: Sequence[TestWitness], head: Head) -> Finding:
    first, explanation = misses[0], misses[0].explanation or None
    text, remedy = (_detected if is_detected(witnesses[0]) else _undetected)(witnesses)
    if lines := sorted(miss.line for miss in misses if miss.tests_run == 0 and miss.file == first.file):
        place = f"line {lines[0]}" if lines[0] == lines[-1] else f"lines {lines[0]} to {lines[-1]}"
        text += f" So no test reaches {place} of {first.file}."
    others = head.search.self_comparisons if head.search else []
    if others and any(miss.exposed for miss in misses) and "with itself" not in text and witnesses[0].changes:
        text += f" {listed(others)} would show some of them, but compares the kernel with itself."
    return Finding(
        problem=first.problem,
        cause=first.cause or Cause.OTHER,
        aspect=(explanation and explanation.aspect) or None,
        subject=explanation and explanation.subject,
        faults=len(misses),
        text=text,
        remedy=remedy,
        tried=is_detected(witnesses[0]),
        mutants=[miss.id for miss in misses],
    )


def _detected(witnesses: Sequence[TestWitness]) -> tuple[str, str]:
    first = witnesses[0]
    assertions = [w.assertion for w in witnesses if w.assertion and w.assertion.factor not in (None, 1)]
    tightest = min(assertions, key=lambda assertion: assertion.factor or 0, default=None)
    if tightest and not first.changes:
        need = f"need {_tolerances(tightest, tightest.needed)}" if tightest.needed else "are exact"
        needed = f"Correct variants {need}."
        return f"{uses(tightest)}. {needed}", f"Use {_tolerances(tightest, tightest.factor or 1)}."
    if not first.changes:
        return f"{first.test} detects them only with some random numbers.", "Run it with more seeds."
    change = first.changes[-1]
    tried = [*dict.fromkeys(listed([*map(phrase, witness.changes)]) for witness in witnesses)]
    more = f", or {len(tried) - 2} other variations" if len(tried) > 3 else ""
    remedy = f"Run {_function(first)} with {', or with '.join(tried[: 2 if more else 3])}{more}."
    if tightest and (tightest.factor or 1) > 1:
        looser = _tolerances(tightest, tightest.factor or 1)
        remedy += f" Correct variants may then need {looser} in line {tightest.line}."
    elif tightest:
        some = "For some, also" if len(assertions) < len(witnesses) else "Also"
        remedy += f" {some} use {_tolerances(tightest, tightest.factor or 1)} in line {tightest.line}."
    return f"{first.file}:{change.line}: {_gap(change)}.", remedy


def _undetected(witnesses: Sequence[TestWitness]) -> tuple[str, str]:
    first = min(witnesses, key=lambda witness: len(witness.changes))
    where = f" with {listed([*map(phrase, first.changes)])}" if first.changes else ""
    text = f"The answers are wrong in {_function(first)}{where}"
    if (assertion := first.assertion) is None:
        advice = "Compare that result with a reference, or run the test under compute-sanitizer."
        return f"{text}, but no comparison in {first.file} sees it.", advice
    if assertion.compares_itself:
        text = f"{text}, but {assertion.file}:{assertion.line} compares the kernel with itself."
        return text, "Compare with a reference that does not call the library."
    need = f" Correct variants need {_tolerances(assertion, assertion.needed)}." if assertion.needed else ""
    nearest = f"{assertion.file}:{assertion.line}, with {_given(assertion)}"
    text = f"{text}, but pass its comparisons. The nearest is {nearest}."
    return (
        text + need,
        "No tighter tolerance is safe there. Compare every output with a reference in float64.",
    )


def _given(assertion: Assertion) -> str:
    return _tolerances(assertion, 1) or "the default tolerance"


def uses(assertion: Assertion) -> str:
    return f"{assertion.file}:{assertion.line} uses {_given(assertion)}"


def _tolerances(assertion: Assertion, factor: float) -> str:
    def written(value: float) -> str:
        digits, _, power = f"{value:.1e}".partition("e")
        return f"{digits.removesuffix('.0')}e{int(power)}" if value else "0"

    return ", ".join(f"{name}={written(value * factor)}" for name, value in assertion.tolerances.items())


def _function(variation: Variation) -> str:
    return variation.test.partition("[")[0].rpartition("::")[2]


def _gap(change: TestChange) -> str:
    """What the test's own cases lack."""
    name, seen = change.name, sorted(change.seen, key=lambda text: (len(text), text))
    sizes = [int(size) for size in seen if size.isdigit()]
    if name.startswith("the size"):
        return f"{name} never changes"
    if change.kind is ChangeKind.SIZE and len(sizes) > 1 and change.value.isdigit():
        if int(change.value) > 4 * max(sizes) or int(change.value) > max(sizes) > 256:
            return f"{name} is at most {max(sizes):,}"
        if all(size.bit_count() == 1 for size in sizes) and int(change.value).bit_count() > 1:
            return f"{name} is always a power of two"
        if len(sizes) > _MOST_LISTED:
            return f"{name} is never {change.value}"
    if seen:
        values = [*seen[:_MOST_LISTED], *["the like"] * (len(seen) > _MOST_LISTED)]
        return f"{name} is always {listed(values, 'or')}"
    return {
        ChangeKind.ARGUMENT: f"{name} is never passed",
        ChangeKind.VALUES: f"{name} always has random values of one scale",
        ChangeKind.CONSTANT: f"all elements are equal in {name}",
        ChangeKind.GUARD_BANDS: "nothing notices a read or a write past the end of a tensor",
        ChangeKind.LAYOUT: f"{name} is always contiguous",
        ChangeKind.GRADIENT: f"the gradient of {name} is not compared with the reference's",
    }.get(change.kind, f"{name} never changes")


def phrase(change: TestChange) -> str:
    """Names a change, so that it fits after "with"."""
    if change.kind is ChangeKind.GRADIENT:
        return f"a comparison of the gradient of {change.name}"
    if change.kind is ChangeKind.GUARD_BANDS:
        return "NaN after each tensor"
    if change.kind is ChangeKind.CONSTANT:
        return f"unequal values in {change.name}"
    if change.value.startswith("lambda x: "):
        body = change.value.removeprefix("lambda x: ")
        return (
            f"`{re.sub(r'(?<![.a-z])x(?![a-z])', change.name, body)}`"
            if change.name.isidentifier()
            else f"`{body}` for {change.name}"
        )
    if not change.seen:
        return f"a tensor for {change.name}"
    return f"{change.name}={change.value}" if " " not in change.name else f"{change.value} for {change.name}"


def shown_by(witness: TestWitness) -> str:
    """One sentence about the variation that shows a fault."""
    changes, assertion = [*map(phrase, witness.changes)], witness.assertion
    changes += (
        [_tolerances(assertion, assertion.factor)]
        if assertion and assertion.factor and assertion.factor != 1
        else []
    )
    where = f"{witness.test} with {listed(changes)}" if changes else witness.test
    return f"{where} fails on it." if is_detected(witness) else f"It is wrong in {where}, which still passes."


def suspicion(suspect: Suspect) -> str:
    """One sentence about a suspected bug in the library."""
    where = f" with {listed([*map(phrase, suspect.changes)])}" if suspect.changes else ""
    return f"In {suspect.test}{where}, the unchanged code seems wrong: {suspect.message}."
