"""GitHub's Markdown, short enough for a step summary or a comment."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from mutkern.files import Json
from mutkern.report import advice, comparison, scores, text
from mutkern.words import printable, rate

_MOST_FINDINGS, _MOST_ROWS, _LONGEST_TEXT = 12, 50, 600


def escaped(words: object) -> str:
    plain = printable(" ".join(str(words).split()))[:_LONGEST_TEXT]
    return re.sub(r"[\\`*_{}\[\]<>#|~&$@!]|:(?! )|(?<=www)\.|^[-+=]|(?<=\d)[.)](?= )", r"\\\g<0>", plain)


def render(report: Json, verdict: Json | None = None) -> str:
    """`verdict` is a gate's."""
    is_comparison = "checkers" in report
    subject = f"{len(report['checkers'])} checkers" if is_comparison else report["settings"]["checker"]
    parts = [f"## mutkern: {escaped(subject)}"]
    parts += [] if report["complete"] else ["**INCOMPLETE: some variants could not be judged.**"]
    if verdict is not None:
        parts.append(f"**The gate {'passed' if verdict['passed'] else 'FAILED'}.**")
        parts.append(_list(remark["text"] for remark in (*verdict["failures"], *verdict["notices"])))
    parts += [] if is_comparison else [f"**{escaped(text.headline(report))}**"]
    parts += map(escaped, [text.device_line(report["environment"]), *text.caveats(report)])
    parts += _comparison(report) if is_comparison else _audit(report)
    return "\n\n".join(filter(None, parts)) + "\n"


def _comparison(report: Json) -> list[str]:
    columns, rows = comparison.table(report)
    headers = ["checker", *(f"{name} ({base})" for name, base in columns[1:])]
    return [_table(headers, rows), escaped(comparison.footnote(report)), _list(comparison.notes(report))]


def _audit(report: Json) -> list[str]:
    rows = [
        [
            text.family_label(report, name),
            *(c["faults"], c["detected"], text.detection(c)),
            *(c["controls"], c["false_kills"], rate(c["false_kills"], c["controls"])),
        ]
        for name, c in scores.rows(report).items()
    ]
    parts = [_table(["family", "faults", "detected", "rate", "controls", "false kills", "rate"], rows)]
    parts += map(escaped, [*text.footnote(report).splitlines(), *advice.warnings(report)])
    if findings := report["findings"][:_MOST_FINDINGS]:
        lines = (f"1. {escaped(f['text'])} **Remedy:** {escaped(f['remedy'])}" for f in findings)
        parts += ["### Findings", "\n".join(lines)]
    for title, chosen in text.sections(report).items():
        rows = [
            [f"{e['file']}:{e['line']}", e["id"], e.get("cause") or "", text.change(e)]
            for e in chosen[:_MOST_ROWS]
        ]
        parts += [
            f"### {escaped(title)} ({len(chosen)})",
            _table(["where", "id", "cause", "change"], rows, "---"),
        ]
        parts += [f"report.html has the other {len(chosen) - len(rows)}."] * (len(chosen) > len(rows))
    return parts


def _list(items: Iterable[str]) -> str:
    lines = [f"- {escaped(item)}" for item in items]
    return "\n".join(
        lines[:_MOST_ROWS] + [f"- and {len(lines) - _MOST_ROWS} more"] * (len(lines) > _MOST_ROWS)
    )


def _table(headers: Sequence[str], rows: Iterable[Sequence[object]], alignment: str = "--:") -> str:
    lines = [
        [*map(escaped, headers)],
        ["---", *[alignment] * (len(headers) - 1)],
        *([*map(escaped, row)] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
