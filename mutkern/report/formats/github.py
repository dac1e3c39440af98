"""Annotations for GitHub Actions."""

import posixpath
from collections.abc import Iterator

from mutkern.report import summary, text
from mutkern.report.gate import GateResult
from mutkern.report.schema import Comparison, Entry, Report
from mutkern.words import printable

_MOST = 50  # annotations of each level. GitHub shows no more


def workflow_commands(
    report: Report | Comparison, gate: GateResult | None, folder: str = ""
) -> Iterator[str]:
    """Yields errors for what failed the gate, and then warnings for what the checker got wrong.

    `folder` is the path of the working folder within the repository.
    """
    gate, places, wrong = gate or GateResult([], []), dict[str | None, dict[str, str]](), list[Entry]()
    if isinstance(report, Report):
        for entry in report.entries:
            file = posixpath.normpath(posixpath.join(folder, text.path_of(report, entry)))
            places[entry.id] = {"file": file, "line": str(entry.line)}
        named = {remark.id for remark in gate.failures}
        wrong = [e for entries in summary.sections(report).values() for e in entries if e.id not in named]
    for level, remarks in (("error", gate.failures), ("notice", gate.notices)):
        for remark in remarks[:_MOST]:
            yield _command(level, "mutkern gate", remark.text, places.get(remark.id, {}))
    for entry in sorted(wrong, key=lambda entry: -(entry.severity or 0))[:_MOST]:
        yield _command("warning", entry.id, f"{text.outcome(entry)}\n{text.change(entry)}", places[entry.id])


def _command(level: str, title: str, message: str, place: dict[str, str]) -> str:
    values = {key: _escaped(value) for key, value in (place | {"title": title}).items()}
    properties = (f"{key}={text.replace(':', '%3A').replace(',', '%2C')}" for key, text in values.items())
    return f"::{level} {','.join(properties)}::{_escaped(message)}"


def _escaped(words: str) -> str:
    return printable(words.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A"))
