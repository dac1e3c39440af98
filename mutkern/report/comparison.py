"""Several checkers side by side, on the faults and controls that all of them were scored on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tabulate import tabulate

from mutkern.report import text
from mutkern.words import count, rate

SCHEMA = 1
Json = dict[str, Any]
_SCORED = {"mutants": ("detected", "missed"), "controls": ("accepted", "rejected")}


def compare(reports: Mapping[str, Json], unusable: Mapping[str, str]) -> Json:
    """`unusable` has the reason why each of the others could not be scored."""
    from mutkern.report.data import count_families

    entries = {
        name: [
            entry
            for part, statuses in _SCORED.items()
            for entry in report[part]
            if entry["status"] in statuses
        ]
        for name, report in reports.items()
    }
    ids = [{entry["id"] for entry in own} for own in entries.values()]
    common, first = set.intersection(*ids), next(iter(reports.values()))
    return {
        "schema": SCHEMA,
        "complete": all(report["complete"] for report in reports.values()),
        "environment": first["environment"],
        "settings": {key: value for key, value in first["settings"].items() if key != "checker"},
        "assumptions": first["assumptions"],
        "checkers": [
            {
                "name": name,
                "families": count_families([entry for entry in entries[name] if entry["id"] in common]),
                "rejected_originals": [o["file"] for o in report["originals"] if o["status"] == "rejected"],
            }
            for name, report in reports.items()
        ],
        "unusable": dict(unusable),
        "not_common": sorted(set.union(*ids) - common),
    }


def comparison_summary(comparison: Mapping[str, Any]) -> str:
    checkers = comparison["checkers"]
    families, total = checkers[0]["families"], text.total(checkers[0])
    headers = [f"{text.family_label(comparison, name)}\n{c['faults']}" for name, c in families.items()]
    headers = ["checker\nof", *headers, f"all\n{total['faults']}", f"severe\n{total['severe_faults']}"]
    rows = []
    for checker in checkers:
        own = text.total(checker)
        rates = [rate(c["detected"], c["faults"]) for c in (*checker["families"].values(), own)]
        severe = rate(own["severe_detected"], own["severe_faults"])
        rows.append([checker["name"], *rates, severe, rate(own["false_kills"], own["controls"])])
    headers.append(f"false kills\n{total['controls']}")
    table = tabulate(rows, headers, colalign=["left", *["right"] * (len(headers) - 1)], disable_numparse=True)
    notes = [f"{name} has no score: {reason}" for name, reason in comparison["unusable"].items()]
    notes += [
        f"{c['name']} rejects the correct {', '.join(c['rejected_originals'])}."
        for c in checkers
        if c["rejected_originals"]
    ]
    if dropped := comparison["not_common"]:
        notes.append(
            f"Left out for all, since some checker has no verdict on them: {count(len(dropped), 'variant')}."
        )
    footnote = text.footnote(checkers[0] | {"environment": comparison["environment"]})
    return "\n\n".join(filter(None, [text.heading(comparison), table + footnote, "\n".join(notes)]))
