"""The report of an audit of a library's tests, as data and as text."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

from mutkern.report import advice, text
from mutkern.words import count, listed, rate

if TYPE_CHECKING:
    from mutkern.library.run import LibraryAudit

Entry = Mapping[str, Any]
_FINDINGS = {
    "tolerance": (
        "The comparison of {subject} is too loose: {faults} passed while wrong on the tests' own calls.",
        "Tighten it. `mutkern init` and `mutkern suite` calibrate a tolerance.",
    ),
    "unchecked-output": (
        "The tests pass whatever some elements of {subject} hold, which hides {faults}.",
        "Compare all of it, with an absolute tolerance below its size.",
    ),
    "memory": (
        "Nothing notices what {subject} does to memory, which hides {faults}.",
        "Fill new outputs with NaN, put guard bands around tensors, and check that inputs are unchanged.",
    ),
    "schedule": (
        "The work of {subject} happens to run in a harmless order, which hides {faults}.",
        "Run it through `mutkern.with_schedule`, or under compute-sanitizer's racecheck.",
    ),
}


def add_library(report: dict[str, Any], audit: LibraryAudit) -> None:
    """A survivor that was not shown wrong may be a fault, so the detection rate is a range."""
    baseline, tests = audit.baseline, {mutant.id: verdict for mutant, verdict in audit.verdicts.items()}
    for entry in (*report["mutants"], *report["controls"], *report["excluded_controls"]):
        entry |= {"test": tests[entry["id"]].test, "tests_run": tests[entry["id"]].tests_run}
    for family, counts in report["families"].items():
        counts["undecided"] = sum(
            m["family"] == family and m["status"] == "undecided" for m in report["mutants"]
        )
    total = text.total(report)
    most, least = total["faults"] + total["undecided"], total["faults"]
    report["detection_range"] = [100 * total["detected"] / n if n else None for n in (most, least)]
    report["findings"] = _findings(report["mutants"])
    report["tests"] = {
        "collected": len(baseline.collected),
        "reaching": [test.name for test in baseline.tests],
        "skipped": baseline.skipped,
        "failing_elsewhere": baseline.failing,
        "calls": baseline.calls,
    }
    unreached = baseline.unreached_kernels()
    report["unreached_kernels"] = [
        {"file": file, "line": line, "name": name} for file, line, name in unreached
    ]
    report["autotune"] = baseline.plan.choices


def _findings(mutants: Sequence[Entry]) -> list[dict[str, Any]]:
    groups = collections.defaultdict(list)
    for mutant in mutants:
        if mutant["cause"]:
            groups[mutant["cause"], mutant["explanation"]["subject"]].append(mutant["id"])
    return [
        {
            "problem": None,
            "cause": cause,
            "aspect": "",
            "subject": subject,
            "faults": len(ids),
            "mutants": ids,
        }
        | {"text": _FINDINGS[cause][0].format(subject=subject, faults=count(len(ids), "fault"))}
        | {"remedy": _FINDINGS[cause][1]}
        for (cause, subject), ids in sorted(groups.items(), key=lambda group: (-len(group[1]), group[0]))
    ]


def _range(counts: Entry) -> str:
    low, high = (rate(counts["detected"], counts["faults"] + more) for more in (counts["undecided"], 0))
    return low if high in (low, "-") else f"{low} to {high}"


def _table(report: Entry) -> str:
    rows = [
        [
            text.family_label(report, name),
            *(c["detected"], c["faults"] - c["detected"], c["undecided"], _range(c)),
            *(c["controls"], c["false_kills"]),
        ]
        for name, c in {**report["families"], "all": text.total(report)}.items()
    ]
    headers = ["family", "detected", "missed", "undecided", "detection", "controls", "false kills"]
    return tabulate(rows, headers, colalign=["left", *["right"] * 6], disable_numparse=True) + text.footnote(
        report
    )


def _tests_line(tests: Entry) -> str:
    line = f"Tests: {len(tests['reaching'])} of {tests['collected']} reach the mutated files"
    return line + (f"; {len(tests['skipped'])} were skipped." if tests["skipped"] else ".")


def library_summary(report: Entry) -> str:
    mutants, excluded, here = report["mutants"], report["excluded_controls"], Path()
    left_out = [mutant for mutant in mutants if mutant["status"] not in ("detected", "missed", "undecided")]
    parts = [
        f"{text.heading(report)}\n{_tests_line(report['tests'])}",
        _table(report),
        text.outside_the_rates(left_out, excluded),
    ]
    if failing := report["tests"]["failing_elsewhere"]:
        parts.append(
            f"WARNING: failing without reaching the mutated files, and so left out: {listed(failing[:5])}."
        )
    if unreached := report["unreached_kernels"]:
        places = [[text.place(kernel, here), kernel["name"]] for kernel in unreached]
        parts.append(f"Kernels that no test reaches ({len(places)}):\n{tabulate(places, tablefmt='plain')}")
    parts += [
        advice.findings(report, with_unexplained=False),
        *text.listings(report, here, with_undecided=True),
    ]
    return "\n\n".join(filter(None, parts))


def library_headline(report: Entry) -> str:
    total = text.total(report)
    return (
        f"Detected {total['detected']}, missed {total['faults'] - total['detected']} and left "
        f"{total['undecided']} undecided ({_range(total)}); "
        f"rejected {total['false_kills']} of {total['controls']} controls."
    )
