"""The JSON that a page's script reads."""

import json
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from mutkern.model import Status
from mutkern.report import advice, next_step, patch_summary, text, variations
from mutkern.report.earlier import PATCH, SUSPECTS
from mutkern.report.schema import Comparison, Entry, FalseKillFinding, Finding, Report, SharedVariant

_SHARED_FIELDS = ["id", "problem", "file", "line", "family", "benign", "diff", "severity"]
_ENTRY_FIELDS = ["status", "reason", "cause", "symptom", "test"]
MEANINGS = {
    Status.DETECTED: "The checker rejected this fault, as it should.",
    Status.MISSED: "The checker accepted this mutant, although it is known to be wrong.",
    Status.UNDECIDED: "This mutant has no witness. It may be correct, or wrong on an input not yet tried.",
    Status.ACCEPTED: "The checker accepted this control, as it should.",
    Status.FALSE_KILL: "The checker rejected this control, although it is correct.",
    Status.LATENT: "This mutant accesses memory out of bounds, but no output ever showed it.",
    Status.EQUIVALENT: "This variant compiles to the same code as the original.",
    Status.DUPLICATE: "This variant compiles to the same code as another, and only that one is counted.",
    Status.UNVIABLE: "This variant does not compile, or cannot be called.",
    Status.INVALID_CONTROL: "This variant was made as a control, but was found to be wrong.",
    Status.SKIPPED: "This variant was not judged, for the reason given.",
    Status.ERROR: "mutkern failed to judge this variant, so the run is incomplete.",
}


def pieces(run: Report | Comparison) -> Iterator[str]:
    """Yields one JSON object, with a row for each variant. A witness that faults share is stored once."""
    witnesses = dict[str, int]()
    variants: Sequence[Entry | SharedVariant] = run.entries if isinstance(run, Report) else run.variants
    findings = numbered_findings(run) if isinstance(run, Report) else {}
    finding_of = {id: key for key, finding in findings.items() for id in ids_of(finding)}
    checkers = None if isinstance(run, Report) else [checker.name for checker in run.checkers]
    effects = patch_summary.effects(run) if isinstance(run, Report) else {}
    search = run.search if isinstance(run, Report) else None
    yield '{"rows":['
    for index, variant in enumerate(variants):
        recipe = variant.witness and text.recipe_lines(variant.witness)
        row: list[Any] = [getattr(variant, name) for name in _SHARED_FIELDS]
        row += [text.change(variant), recipe and witnesses.setdefault(recipe, len(witnesses))]
        if isinstance(variant, Entry):
            row += [*variant.values(_ENTRY_FIELDS), finding_of.get(variant.id), effects.get(variant.id)]
            row.append(variations.shown_by(variant.variation) if variant.variation else None)
        else:
            row.append([i for i, name in enumerate(checkers or ()) if name in variant.rejected_by])
        yield ("," if index else "") + _compact(row)
    is_library = isinstance(run, Report) and run.counts_undecided
    rest = {
        "columns": [
            *_SHARED_FIELDS,
            "change",
            "witness",
            *(["rejected_by"] if checkers else [*_ENTRY_FIELDS, "finding", "patch", "variation"]),
        ],
        "witnesses": list(witnesses),
        "sources": list(run.sources.items()) if isinstance(run, Report) else [],
        "checkers": checkers,
        "findings": {key: _described(key, finding) for key, finding in findings.items()},
        "attention": [Status.MISSED, *[Status.UNDECIDED] * is_library, Status.FALSE_KILL],
        "patches": {PATCH: search.patch and search.patch.diff, SUSPECTS: search.reproducers}
        if search
        else {},
        "meanings": MEANINGS,
        "isLibrary": is_library,
        "replay": shlex.join(next_step.replay_arguments(run)),
    }
    yield "]," + _compact(rest).removeprefix("{")


def numbered_findings(report: Report) -> dict[str, Finding | FalseKillFinding]:
    """Gives each finding the key by which an address names it."""
    found: dict[str, Finding | FalseKillFinding] = {str(n): f for n, f in enumerate(report.findings, 1)}
    return found | {f"kill-{n}": f for n, f in enumerate(report.false_kill_findings or (), 1)}


def ids_of(finding: Finding | FalseKillFinding) -> list[str]:
    return finding.mutants if isinstance(finding, Finding) else finding.controls


def _described(key: str, finding: Finding | FalseKillFinding) -> dict[str, str]:
    title = (
        f"Finding {key}"
        if isinstance(finding, Finding)
        else f"Cause {key.removeprefix('kill-')} of false kills"
    )
    return {
        "title": title,
        "text": finding.text,
        "remedy": f"{advice.remedy_label(finding)}: {finding.remedy}",
    }


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
