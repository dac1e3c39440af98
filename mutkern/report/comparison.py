"""Puts several checkers side by side, on the faults and controls that all of them have judged."""

from collections.abc import Mapping

from msgspec import UNSET
from msgspec.structs import replace

from mutkern.model import CONTROLS, FAULTS, Reason, Status
from mutkern.report import scores, summary
from mutkern.report.intervals import intervals
from mutkern.report.schema import CheckerScore, Comparison, Entry, Report, SharedVariant, Variant
from mutkern.words import count, rate

_MOST_NAMED = 3


def compare(
    reports: Mapping[str, Report], unusable: Mapping[str, str], seconds: Mapping[str, float], command: str
) -> Comparison:
    """Compares checkers' reports. `unusable` says, for each checker that has no report, why it has none."""
    counted = (*FAULTS, *CONTROLS)
    judged = {name: {e.id: e for e in reports[name].entries if e.status in counted} for name in reports}
    common, first = set.intersection(*map(set, judged.values())), next(iter(reports.values()))
    not_common = set().union(*judged.values()) - common
    checkers = []
    for name, report in reports.items():
        entries = [entry for entry in judged[name].values() if entry.id in common]
        checkers.append(
            CheckerScore(
                name=name,
                hash=report.provenance.hashes.get("checker") or "",
                seconds=seconds[name],
                families=scores.count_families(entries),
                intervals=intervals(entries) if first.settings.sample else None,
                rejected_originals=report.rejected_originals,
                uncalled_originals=report.uncalled_originals or UNSET,
                unjudged=scores.unjudged(report),
                timing=report.timing,
            )
        )
    why = "some checker has no verdict on it"
    shared = (e.set_aside(Reason.NOT_IN_COMMON, why) if e.id in not_common else e for e in first.entries)
    left_out = scores.left_out(shared)
    hashes = {key: value for key, value in first.provenance.hashes.items() if key != "checker"}
    return Comparison(
        complete=all(report.complete for report in reports.values()),
        environment=first.environment,
        settings=replace(
            first.settings, checker=UNSET, preset=any(r.settings.preset for r in reports.values())
        ),
        provenance=replace(first.provenance, command=command, hashes=hashes, left_out=left_out),
        assumptions=first.assumptions,
        unaudited=first.unaudited,
        since=first.since,
        checkers=checkers,
        unusable=dict(unusable),
        not_common=sorted(not_common),
        silenced=scores.silenced(first) or UNSET,
        variants=[_shared(entry, judged) for entry in first.entries if entry.id in common],
    )


def _shared(entry: Entry, judged: Mapping[str, Mapping[str, Entry]]) -> SharedVariant:
    rejections = (Status.DETECTED, Status.FALSE_KILL)
    return SharedVariant(
        **{name: getattr(entry, name) for name in (*Variant.__struct_fields__, "witness", "severity")},
        rejected_by=[name for name, entries in judged.items() if entries[entry.id].status in rejections],
    )


def table(comparison: Comparison) -> tuple[list[tuple[str, str]], list[list[str]]]:
    """Returns the columns, each as its name and the base of its rates, and a row for each checker."""
    first, rows = comparison.checkers[0], []
    by_family = scores.rows(first).items()
    columns = [(summary.family_label(comparison, name), str(counts.faults)) for name, counts in by_family]
    total = scores.overall(first)
    columns += [("severe", str(total.severe_faults)), ("false kills", str(total.controls))]
    for checker in comparison.checkers:
        total = scores.overall(checker)
        rates = [rate(counts.detected, counts.faults) for counts in scores.rows(checker).values()]
        rates += [rate(total.severe_detected, total.severe_faults)]
        rates += [
            summary.with_originals(rate(total.false_kills, total.controls), checker.rejected_originals, "+")
        ]
        rows.append([checker.name, *rates, f"{checker.seconds:.2g}"])
    return [("checker", "of"), *columns, ("seconds", "a run")], rows


def notes(comparison: Comparison, with_files: bool = True) -> list[str]:
    lines = [f"{name} has no score: {reason}" for name, reason in comparison.unusable.items()]
    rejecting = sum(bool(checker.rejected_originals) for checker in comparison.checkers)
    if rejecting:
        lines.append(
            "An original is a correct kernel with no edit. The false-kill rate counts only controls."
        )
    for checker in comparison.checkers:
        if checker.rejected_originals and (with_files or rejecting <= _MOST_NAMED):
            lines.append(f"{checker.name} rejects the correct {', '.join(checker.rejected_originals)}.")
        if checker.uncalled_originals:
            lines.append(f"{checker.name} never calls the correct {', '.join(checker.uncalled_originals)}.")
    if dropped := len(comparison.not_common):
        variants = count(dropped, "variant")
        lines.append(f"Left out for all, since some checker has no verdict on them: {variants}.")
    return lines
