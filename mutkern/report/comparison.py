"""Several checkers side by side, on the faults and controls that all of them were scored on."""

from __future__ import annotations

from collections.abc import Mapping

from tabulate import tabulate

from mutkern.files import Json
from mutkern.model import CONTROLS, FAULTS
from mutkern.report import scores, text
from mutkern.report.intervals import intervals
from mutkern.words import count, rate

_UNEVEN = {"status": "skipped", "reason": "some checker has no verdict on it"}
# What an entry says whatever the checker.
_SHARED = (
    "id",
    "problem",
    "file",
    "line",
    "language",
    "family",
    "rule",
    "benign",
    "diff",
    "witness",
    "severity",
)


def compare(
    reports: Mapping[str, Json], unusable: Mapping[str, str], seconds: Mapping[str, float], command: str
) -> Json:
    """`unusable` has the reason why each of the others could not be scored."""
    scored = (*FAULTS, *CONTROLS)
    entries = {
        name: {entry["id"]: entry for entry in scores.entries_of(report) if entry["status"] in scored}
        for name, report in reports.items()
    }
    common, first = set.intersection(*map(set, entries.values())), next(iter(reports.values()))
    checkers = []
    for name, report in reports.items():
        own = [entry for entry in entries[name].values() if entry["id"] in common]
        checkers.append(
            {
                "name": name,
                "hash": report["provenance"]["hashes"]["checker"],
                "seconds": seconds[name],
                "families": scores.count_families(own),
                "intervals": intervals(own) if first["settings"]["sample"] else None,
                **scores.evasions(report),
            }
        )
    hashes = {key: value for key, value in first["provenance"]["hashes"].items() if key != "checker"}
    uneven = set().union(*entries.values()) - common
    left_out = scores.left_out(e | _UNEVEN if e["id"] in uneven else e for e in scores.entries_of(first))
    settings = first["settings"] | {"preset": any(r["settings"].get("preset") for r in reports.values())}
    return {
        "schema": scores.SCHEMA,
        "complete": all(report["complete"] for report in reports.values()),
        "environment": first["environment"],
        "settings": {key: value for key, value in settings.items() if key != "checker"},
        "provenance": first["provenance"] | {"command": command, "hashes": hashes, "left_out": left_out},
        "assumptions": first["assumptions"],
        "since": first["since"],
        "checkers": checkers,
        "unusable": dict(unusable),
        "not_common": sorted(uneven),
        "variants": [
            {key: entry[key] for key in _SHARED}
            | {
                "rejected_by": [
                    n for n, own in entries.items() if own[id]["status"] in ("detected", "rejected")
                ]
            }
            for id, entry in next(iter(entries.values())).items()
            if id in common
        ],
    }


def table(comparison: Json) -> tuple[list[tuple[str, str]], list[list[str]]]:
    """Each column's name and what it is a rate of, and the rows."""
    checkers = comparison["checkers"]
    families, total = checkers[0]["families"], scores.total(checkers[0])
    columns = [(text.family_label(comparison, name), str(c["faults"])) for name, c in families.items()]
    columns = [
        ("checker", "of"),
        *columns,
        ("all", str(total["faults"])),
        ("severe", str(total["severe_faults"])),
    ]
    rows = []
    for checker in checkers:
        own = scores.total(checker)
        rates = [rate(c["detected"], c["faults"]) for c in scores.rows(checker).values()]
        rates += [
            rate(own["severe_detected"], own["severe_faults"]),
            rate(own["false_kills"], own["controls"]),
        ]
        rows.append([checker["name"], *rates, f"{checker['seconds']:.2g}"])
    return [*columns, ("false kills", str(total["controls"])), ("seconds", "a run")], rows


def notes(comparison: Json) -> list[str]:
    lines = [f"{name} has no score: {reason}" for name, reason in comparison["unusable"].items()]
    lines += [
        f"{c['name']} rejects the correct {', '.join(c['rejected_originals'])}."
        for c in comparison["checkers"]
        if c["rejected_originals"]
    ]
    if dropped := comparison["not_common"]:
        lines.append(
            f"Left out for all, since some checker has no verdict on them: {count(len(dropped), 'variant')}."
        )
    return lines


def footnote(comparison: Json) -> str:
    families = comparison["checkers"][0]["families"]
    return text.footnote({"families": families, "environment": comparison["environment"]})


def comparison_summary(comparison: Json) -> str:
    columns, rows = table(comparison)
    alignment = ["left", *["right"] * (len(columns) - 1)]
    body = tabulate(rows, list(map("\n".join, columns)), colalign=alignment, disable_numparse=True)
    parts = [text.heading(comparison), body + footnote(comparison), "\n".join(notes(comparison))]
    return "\n\n".join(filter(None, parts))
