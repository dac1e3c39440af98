"""Opens a stored report, which may be damaged, untrusted or old. It is only ever parsed as JSON."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from mutkern.errors import MutkernError
from mutkern.files import Json, PathLike, read_text
from mutkern.model import Reason, Status
from mutkern.report import scores
from mutkern.report.earlier import COMPARISON, REPORT, TIMERS, require_current
from mutkern.report.schema import SCHEMA, Comparison, Entry, Report, Silenced

_MOST_BYTES = 2**31
_NO_PROVENANCE: Json = {"command": "", "folder": None, "hashes": {}}
# Version 0.1.0 stored no `reason_code`. These are the starts of the sentences that it wrote, so they must
# never change. A reason that is not listed here is the usual one for its status, and needs no sentence.
_OLD_DUPLICATE = "the same code as "
_OLD_SENTENCES = {
    Reason.SILENCED: "silenced by a comment",
    Reason.NEEDS_GPU: "it needs a GPU",
    Reason.CHEAT_NEEDS_FUNCTION: "a cheat wraps a function",
    Reason.ORIGINAL_REJECTED: "the checker rejects the correct",
    Reason.ORIGINAL_NOT_CALLED: "the checker never calls the correct",
    Reason.UNREACHED: "no test reaches it",
    Reason.SAME_FOR_THESE_CALLS: "it compiles to the original's code for every call",
    Reason.WITNESS_NOT_REPRODUCED: "its witness does not show it wrong",
}


def read_report(source: PathLike | Json, may_be_earlier: bool = False) -> Report | Comparison:
    """Reads a report or a comparison from its file, its folder, or the dict that the public API returned.

    Unless it `may_be_earlier`, as a baseline is, it must be from the last run that was given its folder.
    """
    if isinstance(source, dict):
        return _parse(source, "the report")
    path = Path(source)
    if path.name == TIMERS and any(path.with_name(name).exists() for name in (REPORT, COMPARISON)):
        path = path.parent
    if path.is_dir():
        if (path / COMPARISON).exists() and (path / REPORT).exists():
            raise MutkernError(f"{path}: it has both {REPORT} and {COMPARISON}. Name the one that is meant")
        path /= COMPARISON if (path / COMPARISON).exists() else REPORT
    try:
        data = json.loads(read_text(path, _MOST_BYTES), parse_constant=_refuse)
    except (ValueError, RecursionError) as error:
        raise MutkernError(f"{path}: not JSON: {error}") from None
    if not may_be_earlier:
        require_current(path)
    return _parse(data, path)


def read_baseline(source: PathLike | Json) -> Report:
    if isinstance(report := read_report(source, may_be_earlier=True), Comparison):
        name = "" if isinstance(source, dict) else f"{source}: "
        raise MutkernError(f"{name}a baseline is one checker's report.json, and this is a comparison")
    return report


def folder_of(source: str) -> Path:
    return Path(source) if Path(source).is_dir() else Path(source).parent


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not a number")


def _parse(data: Any, name: object) -> Report | Comparison:
    if not isinstance(data, dict) or not {"mutants", "checkers"} & data.keys() or "schema" not in data:
        raise MutkernError(f"{name}: this is not the report of an audit")
    if data["schema"] != SCHEMA:
        raise MutkernError(
            f"{name}: this is schema {data['schema']!r}; this version of mutkern reads schema {SCHEMA}"
        )
    if data.get("provenance") is None:  # the earliest reports have none
        data = data | {"provenance": _NO_PROVENANCE}
    try:
        if "checkers" in data:
            return _with_silenced(_checked_comparison(msgspec.convert(data, Comparison)))
        report = _checked_report(msgspec.convert(data, Report))
    except (msgspec.ValidationError, UnicodeError) as error:
        raise MutkernError(f"{name}: it is damaged: {error}") from None
    add_reason_codes(report.entries)
    return report


def add_reason_codes(entries: Iterable[Entry]) -> None:
    """Upgrades entries that version 0.1.0 wrote, so that no other module has to read their sentences."""
    for entry in entries:
        if entry.reason_code is None:
            sentence = entry.reason or ""
            codes = [code for code, start in _OLD_SENTENCES.items() if sentence.startswith(start)]
            codes += [code for code in Reason if code not in (*_OLD_SENTENCES, Reason.NOT_IN_COMMON)]
            entry.reason_code = next((c for c in codes if c.status(entry.benign) is entry.status), None)
            if entry.status is Status.DUPLICATE:
                entry.duplicate_of = sentence.removeprefix(_OLD_DUPLICATE)


def _with_silenced(comparison: Comparison) -> Comparison:
    """Upgrades a comparison of version 0.1.0, which has its silenced variants only in `left_out`."""
    start = _OLD_SENTENCES[Reason.SILENCED]
    groups = [group for group in comparison.provenance.left_out if group.why.startswith(start)]
    if groups and not comparison.silenced:
        mutants, controls = sum(g.mutants for g in groups), sum(g.controls for g in groups)
        comparison.silenced = Silenced(mutants=mutants, controls=controls)
    return comparison


def _checked_report(report: Report) -> Report:
    entries = report.entries
    if len({entry.id for entry in entries}) < len(entries):
        raise msgspec.ValidationError("it has an id twice")
    if report.families != scores.count_families(entries, report.counts_undecided):
        raise msgspec.ValidationError("its counts are not those of its mutants and controls")
    if report.search:
        try:
            "".encode(report.search.encoding)
        except (LookupError, ValueError):
            raise msgspec.ValidationError("its patches have an unknown encoding") from None
    if report.complete and any(entry.status is Status.ERROR for entry in entries):
        raise msgspec.ValidationError("it has errors, and claims to be complete")
    return report


def _checked_comparison(comparison: Comparison) -> Comparison:
    for checker in comparison.checkers:
        if checker.families != scores.count_families([v.entry_of(checker.name) for v in comparison.variants]):
            raise msgspec.ValidationError(f"the counts of {checker.name} are not those of its variants")
    return comparison
