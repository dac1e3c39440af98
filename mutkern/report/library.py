"""The report of an audit of a library's tests, as text."""

from __future__ import annotations

from pathlib import Path

from tabulate import tabulate

from mutkern.files import Json
from mutkern.model import FAULTS
from mutkern.report import advice, scores, text
from mutkern.words import listed


def _table(report: Json) -> str:
    rows = [
        [
            text.family_label(report, name),
            *(c["detected"], c["faults"] - c["detected"], c["undecided"], text.detection(c)),
            *(c["controls"], c["false_kills"]),
        ]
        for name, c in scores.rows(report).items()
    ]
    headers = ["family", "detected", "missed", "undecided", "detection", "controls", "false kills"]
    return tabulate(rows, headers, colalign=["left", *["right"] * 6], disable_numparse=True) + text.footnote(
        report
    )


def _tests_line(tests: Json) -> str:
    line = f"Tests: {len(tests['reaching'])} of {tests['collected']} reach the mutated files"
    return line + (f"; {len(tests['skipped'])} were skipped." if tests["skipped"] else ".")


def library_summary(report: Json, here: Path) -> str:
    mutants, excluded = report["mutants"], report["excluded_controls"]
    left_out = [mutant for mutant in mutants if mutant["status"] not in (*FAULTS, "undecided")]
    parts = [
        f"{text.heading(report)}\n{_tests_line(report['tests'])}",
        _table(report),
        text.outside_the_rates(left_out, excluded),
    ]
    if failing := report["tests"]["failing_elsewhere"]:
        parts.append(
            f"WARNING: failing without reaching the mutated files, and so left out: {listed(failing[:5])}."
        )
    if unreached := report.get("unreached_kernels"):
        places = [[text.place(kernel, here), kernel["name"]] for kernel in unreached]
        parts.append(f"Kernels that no test reaches ({len(places)}):\n{tabulate(places, tablefmt='plain')}")
    parts += [
        advice.findings(report, with_unexplained=False),
        *text.listings(report, here),
    ]
    return "\n\n".join(filter(None, parts))
