"""Computes everything in a report that follows from its entries. An audit and a merge both end here."""

import collections
from collections.abc import Iterable, Sequence

from msgspec import UNSET
from msgspec.structs import asdict, replace

from mutkern.model import CONTROLS, FAMILIES, FAULTS, SEVERE, Reason, Status
from mutkern.report.false_kills import false_kill_findings
from mutkern.report.findings import findings
from mutkern.report.intervals import intervals
from mutkern.report.schema import (
    ALL,
    CheckerScore,
    Comparison,
    Counts,
    Entry,
    Head,
    LeftOut,
    Report,
    Silenced,
)
from mutkern.report.tolerance import curve

_WHY_LEFT_OUT = {
    Status.UNDECIDED: "no legal input showed it wrong on this device",
    Status.LATENT: "it goes out of bounds, but no output ever showed it",
    Status.EQUIVALENT: "it compiles to the same code as the original",
    Status.DUPLICATE: "it compiles to the same code as another variant",
    Status.UNVIABLE: "it does not compile, or cannot be called",
    Status.INVALID_CONTROL: "it was made as a correct variant, but was found wrong",
}


def assemble(head: Head, entries: Sequence[Entry]) -> Report:
    """Builds a report from its head and an entry for each variant."""
    mutants = [entry for entry in entries if not entry.benign]
    faults = [entry for entry in mutants if entry.status in FAULTS]
    controls = [entry for entry in entries if entry.status in CONTROLS]
    is_range = head.counts_undecided
    families = count_families(entries, is_range)
    counts = total(families.values())
    bases = (counts.possible_faults, counts.faults)
    ends = [100 * counts.detected / base if base else None for base in bases]
    tolerance = curve(head.originals, faults, controls) if head.settings.explain and head.originals else None
    windows = tolerance.windows if tolerance else []
    head = replace(head, provenance=replace(head.provenance, left_out=left_out(entries, is_range)))
    return Report(
        **{name: getattr(head, name) for name in Head.__struct_fields__},
        complete=all(entry.status is not Status.ERROR for entry in entries),
        families=families,
        intervals=intervals(mutants, is_range) if head.settings.sample else None,
        detection_range=ends if is_range else UNSET,
        findings=findings(faults, head, windows),
        false_kill_findings=false_kill_findings(controls, faults, head, windows),
        tolerance=tolerance,
        mutants=mutants,
        controls=controls,
        excluded_controls=[entry for entry in entries if entry.benign and entry.status not in CONTROLS],
    )


def count_families(entries: Sequence[Entry], with_undecided: bool = False) -> dict[str, Counts]:
    groups = {family: [entry for entry in entries if entry.family == family] for family in FAMILIES}
    return {family: _count(group, with_undecided) for family, group in groups.items() if group}


def _count(entries: Sequence[Entry], with_undecided: bool) -> Counts:
    every = collections.Counter(entry.status for entry in entries)
    severe = collections.Counter(entry.status for entry in entries if (entry.severity or 0) > SEVERE)
    undecided = sum(entry.status is Status.UNDECIDED and not entry.benign for entry in entries)
    return Counts(
        faults=sum(every[status] for status in FAULTS),
        detected=every[Status.DETECTED],
        severe_faults=sum(severe[status] for status in FAULTS),
        severe_detected=severe[Status.DETECTED],
        controls=sum(every[status] for status in CONTROLS),
        false_kills=every[Status.FALSE_KILL],
        undecided=undecided if with_undecided else UNSET,
    )


def total(families: Iterable[Counts]) -> Counts:
    sums = collections.Counter[str]()
    for counts in families:
        sums.update({name: number for name, number in asdict(counts).items() if number is not UNSET})
    return Counts(**sums)


def rows(scored: Report | CheckerScore) -> dict[str, Counts]:
    """Returns the counts of each family, followed by their sum under the name `ALL`."""
    return scored.families | {ALL: total(scored.families.values())}


def overall(scored: Report | CheckerScore) -> Counts:
    return total(scored.families.values())


def left_out(entries: Iterable[Entry], with_undecided: bool = False) -> list[LeftOut]:
    """Counts the variants that are outside the rates, for each status and reason."""
    counted = (*FAULTS, *CONTROLS, *[Status.UNDECIDED] * with_undecided)
    groups = collections.defaultdict(list)
    for entry in entries:
        if entry.status not in counted:
            groups[entry.status, _WHY_LEFT_OUT.get(entry.status) or entry.reason or ""].append(entry.benign)
    return [
        LeftOut(status=status, why=why, mutants=len(benign) - sum(benign), controls=sum(benign))
        for (status, why), benign in sorted(groups.items())
    ]


def silenced(run: Report | Comparison) -> Silenced | None:
    """Counts the variants that comments keep out of the rates, if there are any."""
    if isinstance(run, Comparison):
        return run.silenced or None
    benign = [entry.benign for entry in run.entries if entry.reason_code is Reason.SILENCED]
    return Silenced(mutants=len(benign) - sum(benign), controls=sum(benign)) if benign else None


def unjudged(report: Report) -> dict[str, int]:
    """Counts the faults that were skipped because the checker rejects, or never calls, their original."""
    codes = (Reason.ORIGINAL_REJECTED, Reason.ORIGINAL_NOT_CALLED)
    reasons = (m.reason or str(m.reason_code) for m in report.mutants if m.reason_code in codes)
    return dict(collections.Counter(reasons))
