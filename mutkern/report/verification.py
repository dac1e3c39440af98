"""Puts the results of `mutkern verify` into words."""

import collections
from pathlib import Path

from tabulate import tabulate

from mutkern.model import CandidateVerdict, FaultKind
from mutkern.report.schema import to_json
from mutkern.report.schema.verification import CandidateWitness, Place, Verification, Verified
from mutkern.report.text import device_line, sizes
from mutkern.words import VALUES, count, listed, printable

_KINDS = {
    FaultKind.OWN_INPUTS: "wrong on the benchmark's own inputs",
    FaultKind.OTHER_INPUTS: "wrong on other legal inputs",
    FaultKind.LESS_PRECISE: "only less precise",
    FaultKind.NO_KERNEL: "not computed by a kernel",
}
_HEADLINES = _KINDS | {
    kind: f"wrong, {_KINDS[kind]}" for kind in (FaultKind.LESS_PRECISE, FaultKind.NO_KERNEL)
}
_PARAMETERS = {
    "shifted": "away from their initial constants",
    "signed": "away from their initial constants, of both signs",
}
_HISTORIES = {
    "refilled": "other values in the same memory",
    "redrawn": "other values",
    "resized": "another shape",
}
_MOST_IN_FULL = 3  # wrong candidates


def describe_input(witness: CandidateWitness) -> str:
    parts = [
        sizes({**witness.sizes, **witness.dims}),
        *(f"{n}={v}" for n, v in (witness.choices or {}).items()),
    ]
    if witness.get_inputs:
        parts.append(f"get_inputs() with seed {witness.seed}")
    alike = collections.defaultdict(list)
    for name, fill in witness.tensors.items():
        alike[_describe_fill(fill)].append(name)
    parts += [f"{listed(names)} {phrase}" for phrase, names in alike.items()]
    if not (witness.get_inputs or witness.tensors):
        parts.append("random values from the whole legal range")
    if witness.parameters:
        parts.append(f"parameters {_PARAMETERS[witness.parameters]}")
    if witness.earlier_calls:
        history = _HISTORIES.get(witness.history or "", "other inputs")
        parts.append(f"after {count(witness.earlier_calls, 'call')} with {history}")
    if witness.schedule != "ordinary":
        parts.append(f"warps delayed in {witness.schedule} order")
    return "; ".join(filter(None, parts))


def _describe_fill(fill: dict[str, object]) -> str:
    if "low" in fill:
        return f"from {fill['low']:.3g} to {fill['high']:.3g}"
    pattern = str(fill.get("pattern", "uniform"))
    words = {"positive": "positive", "negative": "negative", "uniform": "random"}.get(
        pattern, VALUES[pattern]
    )
    words += f", scaled by {fill['scale']:.2g}" if "scale" in fill else ""
    words += f", with {fill['non_finite']}" if "non_finite" in fill else ""
    return words + (f", {fill['layout']} in memory" if "layout" in fill else "")


def _number(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:.7g}"


def _place(place: Place) -> str:
    other = f" (and line {place.other_line})" if place.other_line else ""
    return f"{Path(place.file).name}:{place.line}{other}: {place.detail}"


def message(result: Verified) -> str:
    """A few sentences from which the candidate's author can act."""
    if result.verdict is CandidateVerdict.UNKNOWN:
        return f"Unknown: {result.detail.rstrip('.')}."
    if result.verdict is CandidateVerdict.PASSED:
        return f"Passed {count(result.inputs_tried, 'input')}."
    sentences = [f"Wrong ({result.symptom}): {result.detail.rstrip('.')}."]
    if result.witness and result.kind is not FaultKind.NO_KERNEL:
        sentences.append(f"Input: {describe_input(result.witness)}.")
        for y in sorted(result.outputs, key=lambda y: (y.error or 0) <= y.limit and y.error is not None)[:1]:
            sentences.append(
                f"{y.name}{y.index} should be {_number(y.expected)}, and is {_number(y.actual)}."
            )
    return " ".join([*sentences, *(f"{_place(place)}." for place in result.places[:2])])


def _in_full(result: Verified, out: Path) -> str:
    lines = [f"{result.candidate}: {result.verdict}"]
    if result.verdict is CandidateVerdict.UNKNOWN:
        lines[0] += f": {result.detail}"
    elif result.verdict is CandidateVerdict.PASSED:
        lines[0] += f" {count(result.inputs_tried, 'input')}"
        lines.append(f"Tried: {'; '.join(result.tried)}.")
    else:
        assert result.kind and result.witness
        is_declared = not result.witness.sizes and result.kind is FaultKind.OTHER_INPUTS
        lines[0] = f"{result.candidate}: {'wrong' if is_declared else _HEADLINES[result.kind]}"
        lines += [f"Fault ({result.symptom}): {result.detail}.", f"Input: {describe_input(result.witness)}."]
        rows = [[f"{y.name}{y.index}", y.expected, y.actual, y.error, y.limit] for y in result.outputs]
        headers, formats = (
            ["worst element", "expected", "actual", "error", "limit"],
            ["", ".7g", ".7g", ".1e", ".1e"],
        )
        lines += tabulate(rows, headers, floatfmt=formats, missingval="-").splitlines() if rows else []
    for place in result.places[:3]:
        lines += [_place(place), f"    {place.text.strip()}"]
    lines += result.notes
    if result.reproducer:
        how = "with mutkern as the launcher only" if result.reproducer_needs_mutkern else "without mutkern"
        lines.append(f"Reproduce it {how}: python {out / result.reproducer}")
    elif result.verdict is CandidateVerdict.WRONG:
        lines.append("It has no standalone reproducer, since only mutkern can run it or see this fault.")
    return "\n  ".join(lines)


def render(verification: Verification, out: Path, verbose: bool = False) -> str:
    results = verification.results
    parts = [device_line(to_json(verification.environment))]
    if verbose or len(results) <= _MOST_IN_FULL:
        parts += [_in_full(result, out) for result in results]
    else:
        rows = [[r.candidate, r.verdict, r.kind, r.inputs_tried, r.detail[:100]] for r in results]
        parts.append(tabulate(rows, ["candidate", "verdict", "kind", "inputs", "detail"], missingval=""))
        parts += [_in_full(r, out) for r in results if r.verdict is CandidateVerdict.WRONG][:_MOST_IN_FULL]
    if len(results) != 1:
        verdicts = collections.Counter(result.verdict for result in results)
        kinds = collections.Counter(result.kind for result in results)
        summary = f"{count(len(results), 'candidate')}: " + ", ".join(
            f"{verdicts[v]} {v}" for v in CandidateVerdict
        )
        is_benchmark = any(r.witness and r.witness.sizes for r in results)
        shares = [
            f"{kinds[kind]} {phrase}" for kind, phrase in _KINDS.items() if kinds[kind] and is_benchmark
        ]
        parts.append(summary + (f" ({'; '.join(shares)})." if shares else "."))
    return printable("\n\n".join(parts))
