"""Everything in a report that follows from its entries. An audit and a merge both end here."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

from mutkern.files import Json
from mutkern.model import CONTROLS, FAMILIES, FAULTS, SEVERE
from mutkern.report import findings
from mutkern.report.intervals import intervals
from mutkern.report.tolerance import curve

SCHEMA = 1
_WHY_LEFT_OUT = {
    "undecided": "no legal input showed it wrong on this device",
    "latent": "it goes out of bounds, but no output ever showed it",
    "equivalent": "it compiles to the same code as the original",
    "duplicate": "it compiles to the same code as another variant",
    "unviable": "it does not compile, or cannot be called",
    "convicted": "it was made as a correct variant, but was found wrong",
}


def assemble(head: Json, entries: Sequence[Json]) -> Json:
    """`head` has all that is not about one variant."""
    mutants = [entry for entry in entries if not entry["benign"]]
    faults = [entry for entry in mutants if entry["status"] in FAULTS]
    controls = [entry for entry in entries if entry["status"] in CONTROLS]
    settings, is_library = head["settings"], "tests" in head
    report = {
        "schema": SCHEMA,
        "complete": all(entry["status"] != "error" for entry in entries),
        **head,
        "provenance": head["provenance"] | {"left_out": left_out(entries, is_library)},
        "families": count_families(entries, is_library),
        "intervals": intervals(mutants, is_library) if settings["sample"] else None,
        "findings": [],
        "tolerance": None,
    }
    if is_library:  # a survivor that was not shown wrong may be a fault
        own = total(report)
        bases = (own["faults"] + own["undecided"], own["faults"])
        report["detection_range"] = [100 * own["detected"] / base if base else None for base in bases]
        report["findings"] = findings.of_library(mutants)
    elif settings["explain"]:
        report["tolerance"] = tolerance = curve(head["originals"], faults, controls)
        report["findings"] = findings.findings(faults, head["coverage"], tolerance["windows"])
    excluded = [entry for entry in entries if entry["benign"] and entry["status"] not in CONTROLS]
    return report | {"mutants": mutants, "controls": controls, "excluded_controls": excluded}


def entries_of(report: Json) -> list[Json]:
    return [*report["mutants"], *report["controls"], *report["excluded_controls"]]


def evasions(report: Json) -> Json:
    """The originals that the checker rejects, and how many faults it leaves unjudged for each reason."""
    reasons = (mutant["reason"] or "" for mutant in report["mutants"] if mutant["status"] == "skipped")
    return {
        "rejected_originals": [o["file"] for o in report["originals"] if o["status"] == "rejected"],
        "unjudged": dict(collections.Counter(why for why in reasons if why.startswith("the checker "))),
    }


def count_families(entries: Sequence[Json], is_library: bool = False) -> dict[str, dict[str, int]]:
    groups = {family: [entry for entry in entries if entry["family"] == family] for family in FAMILIES}
    return {family: _count(own, is_library) for family, own in groups.items() if own}


def _count(entries: Sequence[Json], is_library: bool) -> dict[str, int]:
    every = collections.Counter(entry["status"] for entry in entries)
    severe = collections.Counter(entry["status"] for entry in entries if (entry["severity"] or 0) > SEVERE)
    counts = {
        "faults": every["detected"] + every["missed"],
        "detected": every["detected"],
        "severe_faults": severe["detected"] + severe["missed"],
        "severe_detected": severe["detected"],
        "controls": every["accepted"] + every["rejected"],
        "false_kills": every["rejected"],
    }
    if is_library:
        counts["undecided"] = sum(entry["status"] == "undecided" and not entry["benign"] for entry in entries)
    return counts


def total(report: Json) -> collections.Counter[str]:
    return sum(map(collections.Counter, report["families"].values()), collections.Counter())


def rows(report: Json) -> dict[str, collections.Counter[str]]:
    """Each family's counts, and then those of all."""
    return {name: collections.Counter(own) for name, own in report["families"].items()} | {
        "all": total(report)
    }


def left_out(entries: Iterable[Json], is_library: bool = False) -> list[Json]:
    counted = (*FAULTS, *CONTROLS, *(["undecided"] * is_library))
    groups = collections.defaultdict(list)
    for entry in entries:
        if (status := entry["status"]) not in counted:
            groups[status, _WHY_LEFT_OUT.get(status) or entry["reason"] or ""].append(entry["benign"])
    return [
        {"status": status, "why": why, "mutants": len(benign) - sum(benign), "controls": sum(benign)}
        for (status, why), benign in sorted(groups.items())
    ]
