"""Opens a stored report, which may be damaged or somebody else's. It is only ever read as JSON."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import msgspec

from mutkern.errors import MutkernError
from mutkern.files import Json, read_text
from mutkern.model import CONTROLS, FAULTS
from mutkern.report import schema, scores
from mutkern.report.output import COMPARISON, REPORT

_MOST_BYTES = 2**31
# What reports of schema 1 have gained since the first of them was written.
_ADDED: Json = {"assumptions": [], "sources": {}, "provenance": None, "since": None, "intervals": None}


def read_report(source: str | os.PathLike[str] | Json) -> Json:
    """A report or a comparison, from its file or its folder."""
    if isinstance(source, dict):
        return _checked(source, "the report")
    path = Path(source)
    if path.is_dir():
        if (path / COMPARISON).exists() and (path / REPORT).exists():
            raise MutkernError(f"{path}: it has both {REPORT} and {COMPARISON}. Name the one that is meant")
        path /= COMPARISON if (path / COMPARISON).exists() else REPORT
    try:
        data = json.loads(read_text(path, _MOST_BYTES), parse_constant=_refuse)
    except (ValueError, RecursionError) as error:
        raise MutkernError(f"{path}: not JSON: {error}") from None
    return _checked(data, path)


def folder_of(source: str) -> Path:
    return Path(source) if Path(source).is_dir() else Path(source).parent


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not a number")


def _checked(data: Any, name: object) -> Json:
    if not isinstance(data, dict) or not {"mutants", "checkers"} & data.keys() or "schema" not in data:
        raise MutkernError(f"{name}: this is not the report of an audit")
    if data["schema"] != scores.SCHEMA:
        raise MutkernError(
            f"{name}: this is schema {data['schema']!r}; this version of mutkern reads schema {scores.SCHEMA}"
        )
    report = data | {key: value for key, value in _ADDED.items() if key not in data and "mutants" in data}
    try:
        msgspec.convert(report, schema.Comparison if "checkers" in report else schema.Report)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise MutkernError(f"{name}: it is damaged: {error}") from None
    if complaint := (_odd_comparison if "checkers" in report else _odd_report)(report):
        raise MutkernError(f"{name}: it is damaged: {complaint}")
    return report


def _odd_report(report: Json) -> str:
    entries = scores.entries_of(report)
    if len({entry["id"] for entry in entries}) < len(entries):
        return "it has an id twice"
    if report["families"] != scores.count_families(entries, "tests" in report):
        return "its counts are not those of its mutants and controls"
    if report["complete"] and any(entry["status"] == "error" for entry in entries):
        return "it has errors, and claims to be complete"
    return ""


def _odd_comparison(comparison: Json) -> str:
    for checker in comparison["checkers"]:
        entries = []
        for variant in comparison["variants"]:
            passed, stopped = CONTROLS if variant["benign"] else FAULTS[::-1]
            entries.append(
                variant | {"status": stopped if checker["name"] in variant["rejected_by"] else passed}
            )
        if checker["families"] != scores.count_families(entries):
            return f"the counts of {checker['name']} are not those of its variants"
    return ""
