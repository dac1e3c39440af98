"""The sentences and the table that sum up an audit. The terminal, the page and the Markdown share them."""

import collections
from collections.abc import Sequence

from msgspec import UNSET

from mutkern.model import FAULTS, Reason, Status
from mutkern.report import scores, text
from mutkern.report.schema import ALL, Comparison, Counts, Entry, Report, Run
from mutkern.words import count, rate

_MOST_ASSUMPTIONS = 8
# For undecided mutants whose own sentences differ, such as in the number of inputs that were tried.
_UNDECIDED_BECAUSE = {
    Reason.NO_WITNESS: "no input that was tried shows it wrong",
    Reason.WITNESS_NOT_REPRODUCED: "its witness does not show it wrong on this device",
    Reason.UNREACHED: "no test reaches it",
    Reason.SAME_FOR_THESE_CALLS: "it compiles to the original's code for the tests' calls",
}


def heading(run: Report | Comparison, is_brief: bool = False) -> list[str]:
    return [text.device_line(run.environment), *caveats(run, is_brief)]


def caveats(run: Report | Comparison, is_brief: bool = False) -> list[str]:
    """Returns the sentences that a reader must see before the rates."""
    settings = run.settings
    limits = [f"family {', '.join(settings.family)}"] if settings.family else []
    limits += [f"rule {', '.join(settings.rule)}"] if settings.rule else []
    limits += [f"a sample of {settings.sample} with seed {settings.seed}"] if settings.sample else []
    limits += [f"lines changed since {settings.since}"] if run.is_only_changed_lines else []
    limits += ["shard {}/{}".format(*settings.shard)] if settings.shard else []
    part = "some of the mutants" if settings.mutate else "part of the corpus"
    lines = [f"Only {part}: {'; '.join(limits)}."] if limits else []
    if settings.within:
        rest = "The tests were not varied. " * (settings.variations == 0)
        lines.append(
            f"Stopped after {settings.within:g} s. {rest}For the rest, replace --within by --resume."
        )
    if run.since and run.since.everything:
        lines.append(f"Every line is audited: {run.since.everything} has changed since {settings.since}.")
    if silenced := scores.silenced(run):
        lines.append(text.silenced_line(silenced))
    if isinstance(run, Report) and run.tests and run.tests.needs:
        lines.append(f"The simulator reported {run.tests.needs} to the tests, which need more than sm_89.")
    if settings.precision:
        lines.append(f"The kernels are held to the precision of {settings.precision}.")
    if settings.preset:
        lines.append(
            "A preset follows a protocol, on this corpus and at small sizes. It is not the upstream code."
        )
    if isinstance(run, Report) and (tests := run.tests):
        skipped = f"; {len(tests.skipped)} were skipped" if tests.skipped else ""
        lines.append(f"Tests: {len(tests.reaching)} of {tests.collected} reach the mutated files{skipped}.")
    if run.unaudited:
        lines.append(f"{count(len(run.unaudited), 'solution')} could not be audited.")
    assumed = [f"Assumed for {line}." for line in run.assumptions]
    if is_brief and len(assumed) > _MOST_ASSUMPTIONS:
        assumed = [f"The report lists {len(assumed)} assumptions about sizes and legal inputs."]
    return lines + assumed


def unaudited_rows(run: Run) -> list[list[str]]:
    return [[row.file, row.reason] for row in run.unaudited or ()]


def family_table(report: Report) -> tuple[list[str], list[list[object]]]:
    """Returns the headers, and a row for each family and for all. Columns without data are left out."""
    has_undecided, has_severe, rows = report.counts_undecided, report.has_severities, []
    headers = ["family", "faults", "detected", *["undecided"] * has_undecided, "rate"]
    # An undecided mutant has no severity, so a rate of the severe faults would look like the range's top.
    severe = ["severe"] if has_undecided else ["severe", "rate"]
    headers += [*severe * has_severe, "controls", "false kills", "rate"]
    for family, c in scores.rows(report).items():
        row: list[object] = [family_label(report, family), c.faults, c.detected]
        row += [*[c.undecided or 0] * has_undecided, detection(c)]
        if has_severe and has_undecided:
            row.append(f"{c.severe_detected} of {c.severe_faults}")
        elif has_severe:
            row += [c.severe_faults, rate(c.severe_detected, c.severe_faults)]
        rows.append([*row, c.controls, c.false_kills, rate(c.false_kills, c.controls)])
    return headers, rows


def family_label(run: Run, family: str) -> str:
    return family + "*" * (family == "sync" and run.environment.simulated)


def simulation_note(run: Report | Comparison) -> list[str]:
    """Explains the star that `family_label` adds, if it adds one."""
    families = (run if isinstance(run, Report) else run.checkers[0]).families
    is_estimate = run.environment.simulated and "sync" in families
    return ["* An estimate: whether a race shows depends on timing, which is simulated."] * is_estimate


def range_note(report: Report) -> list[str]:
    """Explains the ranges that `detection` gives, if it gives any."""
    total = scores.overall(report)
    note = "A range's lower end counts every undecided mutant as a miss, and its upper end counts none."
    return [note] * bool(total.undecided and total.detected)


def intervals_note(report: Report, each_family: bool = True) -> list[str]:
    """Says how far a sample's rate may be off. It stays out of the table, whose ranges mean another thing."""
    intervals = dict(report.intervals or {})
    if ALL not in intervals:
        return []
    what = "range's lower end" if scores.overall(report).undecided else "rate"
    note = "Without sampling, the {} would be between {:.0f}% and {:.0f}%".format(what, *intervals.pop(ALL))
    families = [f"{name} between {low:.0f}% and {high:.0f}%" for name, (low, high) in intervals.items()]
    return [f"{note} (95% confidence)." + f" By family: {', '.join(families)}." * each_family]


def left_out_lines(report: Report) -> list[str]:
    counted = (*FAULTS, *[Status.UNDECIDED] * report.counts_undecided)
    groups = {
        "Mutants": [m for m in report.mutants if m.status not in counted],
        "Controls": report.excluded_controls,
    }
    lines = [
        f"{kind} outside the rates: {text.tally(entries)}." for kind, entries in groups.items() if entries
    ]
    # Where no original could run, the table does not show that a whole problem is missing.
    audited = {original.problem for original in report.originals}
    needs = (
        e for e in report.entries if e.reason_code is Reason.NEEDS_GPU and report.settings.mutate is UNSET
    )
    unrun = {entry.problem: entry.reason for entry in needs if entry.problem not in audited}
    lines += [f"{problem} was skipped: {reason}." for problem, reason in unrun.items()]
    return lines + [text.discarded_line(report.entries)] * any(e.inputs_discarded for e in report.entries)


def by_reason(undecided: Sequence[Entry]) -> dict[str, list[Entry]]:
    """Groups undecided mutants by their own sentences, the largest group first."""
    groups = collections.defaultdict(list)
    for entry in undecided:
        groups[why_undecided(entry)].append(entry)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def why_undecided(entry: Entry) -> str:
    return entry.reason or _UNDECIDED_BECAUSE.get(
        entry.reason_code or Reason.NO_WITNESS, "no reason is recorded"
    )


def undecided_lines(report: Report) -> list[str]:
    """Counts the undecided mutants for each kind of reason."""
    groups = collections.defaultdict(list)
    for mutant in report.mutants:
        if mutant.status is Status.UNDECIDED:
            groups[mutant.reason_code or Reason.NO_WITNESS].append(why_undecided(mutant))
    return [
        f"{len(own)} undecided: {own[0] if len(set(own)) == 1 else _UNDECIDED_BECAUSE.get(code, code)}."
        for code, own in sorted(groups.items(), key=lambda group: -len(group[1]))
    ]


def with_originals(false_kills: str, rejected_originals: Sequence[str], joint: str = "and") -> str:
    """Adds the rejected originals to a figure of false kills, which alone could say that there are none."""
    return false_kills + f" {joint} {count(len(rejected_originals), 'original')}" * bool(rejected_originals)


def detection(counts: Counts) -> str:
    """Formats the detection rate. It is a range if there are undecided survivors, which may be misses."""
    low, high = rate(counts.detected, counts.possible_faults), rate(counts.detected, counts.faults)
    return low if high in (low, "-") else f"{low} to {high}"


def headline(report: Report) -> str:
    total = scores.overall(report)
    found = f"Detected {total.detected} of {total.faults} faults"
    if report.counts_undecided:
        missed = total.faults - total.detected
        found = f"Detected {total.detected}, missed {missed} and left {total.undecided or 0} undecided"
    found += f" ({detection(total)}); rejected {total.false_kills} of {total.controls} controls"
    found = with_originals(found, report.rejected_originals)
    if silenced := scores.silenced(report):
        found += f"; {text.silenced_variants(silenced)} silenced"
    return f"{found}."


def sections(report: Report, with_undecided: bool = False) -> dict[str, list[Entry]]:
    """Returns the entries that need attention, under the titles of their lists.

    Undecided mutants need it where they count in the rate. `with_undecided` lists them anyway.
    """
    titles = {
        Status.MISSED: "Missed faults",
        **({Status.UNDECIDED: "Undecided mutants"} if with_undecided or report.counts_undecided else {}),
        Status.FALSE_KILL: "False kills",
        Status.INVALID_CONTROL: "Controls that the judge found wrong; their rule or the judge has a bug",
        Status.ERROR: "INCOMPLETE: could not judge",
    }
    found = {title: [e for e in report.entries if e.status is status] for status, title in titles.items()}
    return {title: entries for title, entries in found.items() if entries}
