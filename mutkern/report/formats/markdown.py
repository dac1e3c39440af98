"""A report in GitHub's Markdown, short enough for a step summary or a comment."""

import re
from collections.abc import Iterable, Sequence

from mutkern.model import Status
from mutkern.report import advice, comparison, patch_summary, summary, text, timing, variations
from mutkern.report.earlier import PATCH, SUSPECTS
from mutkern.report.gaps import describe_gaps
from mutkern.report.gate import GateResult
from mutkern.report.schema import Comparison, Entry, Report, Search, Timing
from mutkern.words import printable

_MOST_FINDINGS, _MOST_ROWS, _LONGEST_TEXT = 12, 50, 600
_LONGEST_DIFF = 20_000
_SPECIAL = re.compile(r"[\\`*_{}\[\]<>#|~&$@!]|:(?! )|(?<=www)\.|^[-+=]|(?<=\d)[.)](?= )")


def escaped(words: object) -> str:
    plain = printable(" ".join(str(words).split()))[:_LONGEST_TEXT]
    return _SPECIAL.sub(r"\\\g<0>", plain)


def _prose(words: str) -> str:
    """Escapes a sentence, but keeps what it has between backticks as code."""
    parts = re.split(r"`([^`]+)`", printable(" ".join(words.split()))[:_LONGEST_TEXT])
    return "".join(
        f"`{part}`" if index % 2 else _SPECIAL.sub(r"\\\g<0>", part) for index, part in enumerate(parts)
    )


def render(report: Report | Comparison, gate: GateResult | None = None) -> str:
    timers = timing.timings(report)
    kind = "timer" if timers else "checker"
    subject = f"{len(report.checkers)} {kind}s" if isinstance(report, Comparison) else report.settings.checker
    parts = [f"## mutkern: {escaped(subject)}"]
    parts += [] if report.complete else ["**INCOMPLETE: some variants could not be judged.**"]
    if gate is not None:
        parts.append(f"**The gate {'FAILED' if gate.failures else 'passed'}.**")
        parts.append(_list(remark.text for remark in (*gate.failures, *gate.notices)))
    if timers:
        parts += _timers(report, timers)
    else:
        parts += _comparison(report) if isinstance(report, Comparison) else _audit(report)
    return "\n\n".join(filter(None, parts)) + "\n"


def _comparison(report: Comparison) -> list[str]:
    columns, rows = comparison.table(report)
    headers = ["checker", *(f"{name} ({base})" for name, base in columns[1:])]
    parts = [*map(escaped, summary.heading(report)), _table(headers, rows)]
    return [*parts, *map(escaped, summary.simulation_note(report)), _list(comparison.notes(report))]


def _timers(report: Report | Comparison, timers: Sequence[Timing]) -> list[str]:
    parts = [*map(escaped, [text.device_line(report.environment), *timing.notes(report)])]
    if len(timers) > 1:
        return [*parts, _table(*timing.summary_table(timers)), _table(*timing.matrix(timers))]
    parts += [f"**{escaped(timing.headline(timers[0]))}**", _table(*timing.probe_table(timers[0]))]
    items = [
        " ".join(
            ["1.", *(_prose(f"{finding.weakness}: {finding.text}") for finding in findings), _prose(remedy)]
        )
        for findings, remedy in timing.by_remedy(timers[0], report.settings.explain)
    ]
    return [*parts, escaped(" ".join(timing.conditions(timers[0]))), "\n".join(items)]


def _audit(report: Report) -> list[str]:
    parts = [f"**{escaped(summary.headline(report))}**"]
    parts += map(escaped, summary.heading(report))
    parts.append(_table(*summary.family_table(report)))
    notes = [*summary.range_note(report), *summary.simulation_note(report), *summary.intervals_note(report)]
    notes += [*summary.left_out_lines(report), *advice.warnings(report), *describe_gaps(report.gaps or [], 8)]
    parts += map(_prose, notes)
    parts += _library(report, report.search) if report.search else []
    for heading, findings in (
        ("Findings", report.findings),
        ("Why correct kernels are rejected", report.false_kill_findings or []),
    ):
        shown = findings[:_MOST_FINDINGS]
        items = [f"1. {_prose(f.text)} **{advice.remedy_label(f)}:** {_prose(f.remedy)}" for f in shown]
        parts += [f"### {heading}", "\n".join(items)] * bool(items)
        parts += [f"report.html has the other {len(findings) - len(shown)}."] * (len(findings) > len(shown))
    title, rows = advice.varying_verdicts(report)
    parts += [escaped(title), _table(advice.VARYING_HEADERS, rows) if rows else ""]
    for title, entries in summary.sections(report).items():
        rows = [[f"{e.file}:{e.line}", e.id, _why(e), text.change(e)] for e in entries[:_MOST_ROWS]]
        table = _table(["where", "id", "why", "change"], rows, "---")
        parts += [f"### {escaped(title)} ({len(entries)})", table]
        parts += [f"report.html has the other {len(entries) - len(rows)}."] * (len(entries) > len(rows))
    return parts


def _library(report: Report, search: Search) -> list[str]:
    parts = [
        *map(_prose, patch_summary.search_lines(search)[:_MOST_FINDINGS] + patch_summary.why_no_patch(search))
    ]
    if suspects := search.suspects[:_MOST_FINDINGS]:
        items = [
            f"1. {_prose(variations.suspicion(s))} Reproducer: {escaped(s.reproducer)}" for s in suspects
        ]
        parts += [f"### Suspected bugs in the library ({len(search.suspects)})", "\n".join(items)]
        parts += [f"`{SUSPECTS}` adds the reproducers to the tests."]
    if patch := search.patch:
        parts += [
            "### A patch for the tests",
            escaped(patch_summary.gain(report, patch)),
            _list(patch.changes),
        ]
        parts += [
            f"{escaped(patch_summary.proof(patch))} Apply `{PATCH}` with `git apply`.",
            _diff(patch.diff),
        ]
    return parts


def _diff(diff: str) -> str:
    """The fence is longer than any row of backticks in the diff, so nothing there can end it."""
    if len(diff) > _LONGEST_DIFF:
        return "It is too long to show here."
    fence = "`" * max([3, *(len(row) + 1 for row in re.findall("`+", diff))])
    lines = printable(diff.replace("\r\n", "\n")).removesuffix("\n")
    return f"{fence}diff\n{lines}\n{fence}"


def _why(entry: Entry) -> str:
    if entry.status is Status.UNDECIDED:
        return summary.why_undecided(entry)
    return entry.cause or entry.reason or ""


def _list(items: Iterable[str]) -> str:
    lines = [f"- {escaped(item)}" for item in items]
    rest = [f"- and {len(lines) - _MOST_ROWS} more"] if len(lines) > _MOST_ROWS else []
    return "\n".join(lines[:_MOST_ROWS] + rest)


def _table(headers: Sequence[str], rows: Iterable[Sequence[object]], alignment: str = "--:") -> str:
    rule = ["---", *[alignment] * (len(headers) - 1)]
    lines = [[*map(escaped, headers)], rule, *([*map(escaped, row)] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
