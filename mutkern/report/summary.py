"""The summary of an audit as plain text. The page and the Markdown take their sentences from here too."""

from pathlib import Path

from tabulate import tabulate

from mutkern.model import FAULTS, Status
from mutkern.report import advice, scores, text
from mutkern.report.schema import Comparison, Counts, Entry, Report, Run
from mutkern.words import rate


def audit_summary(report: Report, folder: Path) -> str:
    """Renders every part that the report has. `folder` is where the audited files are."""
    counted = (*FAULTS, *[Status.UNDECIDED] * report.counts_undecided)
    left_out = text.tally([mutant for mutant in report.mutants if mutant.status not in counted])
    table = text.number_table(*family_table(report))
    parts = [
        "\n".join(heading(report)),
        "\n".join([table, *simulation_note(report), *intervals_note(report)]),
        f"Mutants outside the rates: {left_out}.\n"
        f"Controls outside the rates: {text.tally(report.excluded_controls)}.",
        text.discarded_line(report.entries) if any(e.inputs_discarded for e in report.entries) else "",
        *advice.warnings(report),
    ]
    if unreached := report.unreached_kernels:
        places = [[text.place(kernel, folder), kernel.name] for kernel in unreached]
        parts.append(f"Kernels that no test reaches ({len(places)}):\n{tabulate(places, tablefmt='plain')}")
    explanations = (advice.findings, advice.false_kills, advice.repeats, advice.tolerance, advice.coverage)
    parts += [part(report) for part in explanations]
    parts += [text.titled_list(title, entries, folder) for title, entries in sections(report).items()]
    return "\n\n".join(filter(None, parts))


def heading(run: Report | Comparison) -> list[str]:
    return [text.device_line(run.environment), *caveats(run)]


def caveats(run: Report | Comparison) -> list[str]:
    """Returns the sentences that a reader must see before the rates."""
    settings = run.settings
    limits = [f"family {', '.join(settings.family)}"] if settings.family else []
    limits += [f"rule {', '.join(settings.rule)}"] if settings.rule else []
    limits += [f"a sample of {settings.sample} with seed {settings.seed}"] if settings.sample else []
    limits += [f"lines changed since {settings.since}"] if run.is_only_changed_lines else []
    limits += ["shard {}/{}".format(*settings.shard)] if settings.shard else []
    lines = [f"Only part of the corpus: {'; '.join(limits)}"] if limits else []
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
    return lines + [f"Assumed for {line}." for line in run.assumptions]


def family_table(report: Report) -> tuple[list[str], list[list[object]]]:
    """Returns the headers, and a row for each family and for all. Columns without data are left out."""
    has_undecided, has_severe, rows = report.counts_undecided, report.has_severities, []
    headers = ["family", "faults", "detected", *["undecided"] * has_undecided, "rate"]
    headers += [*["severe", "rate"] * has_severe, "controls", "false kills", "rate"]
    for family, c in scores.rows(report).items():
        row: list[object] = [family_label(report, family), c.faults, c.detected]
        row += [*[c.undecided or 0] * has_undecided, detection(c)]
        row += [c.severe_faults, rate(c.severe_detected, c.severe_faults)] * has_severe
        rows.append([*row, c.controls, c.false_kills, rate(c.false_kills, c.controls)])
    return headers, rows


def family_label(run: Run, family: str) -> str:
    return family + "*" * (family == "sync" and run.environment.simulated)


def simulation_note(run: Report | Comparison) -> list[str]:
    """Explains the star that `family_label` adds, if it adds one."""
    families = (run if isinstance(run, Report) else run.checkers[0]).families
    is_estimate = run.environment.simulated and "sync" in families
    return ["* An estimate: whether a race shows depends on timing, which is simulated."] * is_estimate


def intervals_note(report: Report) -> list[str]:
    ranges = [f"{name} {low:.0f}-{high:.0f}%" for name, (low, high) in (report.intervals or {}).items()]
    return [f"95% intervals for the whole corpus: {', '.join(ranges)}."] if ranges else []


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
    if silenced := scores.silenced(report):
        found += f"; {text.silenced_variants(silenced)} silenced"
    return f"{found}."


def sections(report: Report) -> dict[str, list[Entry]]:
    """Returns the entries that need attention, under the titles of their lists."""
    titles = {
        Status.MISSED: "Missed faults",
        **({Status.UNDECIDED: "Undecided survivors"} if report.counts_undecided else {}),
        Status.FALSE_KILL: "False kills",
        Status.INVALID_CONTROL: "Controls that the judge found wrong; their rule or the judge has a bug",
        Status.ERROR: "INCOMPLETE: could not judge",
    }
    found = {title: [e for e in report.entries if e.status is status] for status, title in titles.items()}
    return {title: entries for title, entries in found.items() if entries}
