"""Annotations for GitHub Actions."""

import collections
import posixpath
from collections.abc import Iterator, Mapping, Sequence

from mutkern.model import SEVERE
from mutkern.report import summary, text
from mutkern.report.gate import GateResult
from mutkern.report.regressions import Remark
from mutkern.report.schema import Comparison, Entry, Report
from mutkern.words import printable

_MOST = 10  # annotations of each level. GitHub keeps no more of one step
_GATE = "mutkern gate"

_Line = tuple[str, int]  # a file, from the root of the repository, and a line of it


def workflow_commands(
    report: Report | Comparison, gate: GateResult | None, folder: str = ""
) -> Iterator[str]:
    """Yields the gate's errors and notices, and then warnings for what the checker got wrong.

    A source line gets at most one. `folder` is the path of the working folder within the repository.
    """
    gate, lines = gate or GateResult([], []), dict[str, _Line]()
    entries, wrong = dict[str | None, Entry](), list[Entry]()
    if isinstance(report, Report):
        for entry in report.entries:
            file = posixpath.normpath(posixpath.join(folder, text.path_of(report, entry)))
            entries[entry.id], lines[entry.id] = entry, (file, entry.line)
        wrong = [entry for section in summary.sections(report).values() for entry in section]
    for level, remarks in (("error", gate.failures), ("notice", gate.notices)):
        yield from _remarks(level, remarks, entries, lines)
        taken = {lines[remark.id] for remark in remarks if remark.id in lines}
        lines = {id: line for id, line in lines.items() if line not in taken}
    for worst, *others in _by_line(wrong, lines)[:_MOST]:
        message = f"{text.outcome(worst)}\n{text.change(worst)}{_more(others)}"
        yield _command("warning", worst.id, message, lines[worst.id])


def _remarks(
    level: str, remarks: Sequence[Remark], entries: Mapping[str | None, Entry], lines: Mapping[str, _Line]
) -> list[str]:
    """Puts the remarks on the whole run first. If there are too many, the last counts the rest."""
    commands = [_command(level, _GATE, remark.text) for remark in remarks if remark.id not in entries]
    texts = {remark.id: remark.text for remark in remarks if remark.id in entries}
    for worst, *others in _by_line([entries[id] for id in texts], lines):
        commands.append(_command(level, _GATE, texts[worst.id] + _more(others), lines[worst.id]))
    if len(commands) > _MOST:
        commands[_MOST - 1 :] = [_command(level, _GATE, f"The log has {len(commands) - _MOST + 1} more.")]
    return commands


def _by_line(entries: Sequence[Entry], lines: Mapping[str, _Line]) -> list[list[Entry]]:
    """Groups the entries that are in `lines`. The worst comes first, in a group and among the groups.

    The worst line of each status goes ahead, or many misses would hide every false kill.
    """
    groups = collections.defaultdict(list)
    for entry in sorted(entries, key=lambda entry: -(entry.severity or 0)):
        if entry.id in lines:
            groups[lines[entry.id]].append(entry)
    ranked = sorted(groups.values(), key=lambda g: (-sum((e.severity or 0) > SEVERE for e in g), -len(g)))
    leaders = {group[0].status: group[0].id for group in reversed(ranked)}
    return sorted(ranked, key=lambda group: group[0].id not in leaders.values())


def _more(others: Sequence[Entry]) -> str:
    return f"\nThis line has {len(others)} more." if others else ""


def _command(level: str, title: str, message: str, line: _Line | None = None) -> str:
    place = {"file": line[0], "line": str(line[1])} if line else {}
    values = {key: _escaped(value) for key, value in (place | {"title": title}).items()}
    properties = (f"{key}={text.replace(':', '%3A').replace(',', '%2C')}" for key, text in values.items())
    return f"::{level} {','.join(properties)}::{_escaped(message)}"


def _escaped(words: str) -> str:
    return printable(words.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A"))
