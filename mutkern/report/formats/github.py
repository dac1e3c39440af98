"""Annotations for GitHub Actions."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator

from mutkern.files import Json
from mutkern.report import scores, text
from mutkern.words import printable

_MOST = 50  # of each level. GitHub shows no more


def workflow_commands(report: Json, verdict: Json | None, folder: str = "") -> Iterator[str]:
    """Errors for what failed the gate, and then warnings for what the checker got wrong.

    `folder` is the working folder's place in the repository.
    """
    entries = {} if "checkers" in report else {entry["id"]: entry for entry in scores.entries_of(report)}
    remarks = verdict or {"failures": [], "notices": []}
    for level, key in (("error", "failures"), ("notice", "notices")):
        for remark in remarks[key][:_MOST]:
            yield _command(
                level, "mutkern gate", remark["text"], _place(report, entries.get(remark["id"]), folder)
            )
    named = {remark["id"] for remark in remarks["failures"]}
    wrong = (
        [e for own in text.sections(report).values() for e in own if e["id"] not in named] if entries else []
    )
    for entry in sorted(wrong, key=lambda entry: -(entry["severity"] or 0))[:_MOST]:
        message = f"{text.outcome(entry)}\n{text.change(entry)}"
        yield _command("warning", entry["id"], message, _place(report, entry, folder))


def _place(report: Json, entry: Json | None, folder: str) -> dict[str, str]:
    if entry is None:
        return {}
    return {
        "file": posixpath.normpath(posixpath.join(folder, text.path_of(report, entry))),
        "line": str(entry["line"]),
    }


def _command(level: str, title: str, message: str, place: dict[str, str]) -> str:
    properties = (
        f"{key}={_escaped(value).replace(':', '%3A').replace(',', '%2C')}"
        for key, value in (place | {"title": title}).items()
    )
    return f"::{level} {','.join(properties)}::{_escaped(message)}"


def _escaped(words: str) -> str:
    return printable(words.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A"))
