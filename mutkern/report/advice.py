"""The parts of an audit's summary that explain the score: findings, coverage, tolerance and warnings."""

import textwrap
from collections.abc import Sequence

from tabulate import tabulate

from mutkern.model import FAULTS, UNBOUNDED, Cause, Status
from mutkern.report import scores, variations
from mutkern.report.findings import advised_tolerance
from mutkern.report.schema import FalseKillFinding, Finding, Report, TensorCoverage, Window
from mutkern.report.text import number_table, width
from mutkern.report.tolerance import loosest_assertion, parts, present
from mutkern.words import count, listed, rate

_MOST_ROWS = 20
_SHOWN_TOLERANCES = [float(f"1e-{power}") for power in range(1, 9)]
_NO_TOLERANCE_HELPS = (Cause.TIES, Cause.OTHER)
VARYING_HEADERS = ["id", "kind", "rejected", "95% interval", "runs for 99%"]


def findings(report: Report, most: int | None = None) -> str:
    shown = report.findings[:most]
    lines = _numbered(report, shown)
    if rest := report.findings[len(shown) :]:
        faults = count(sum(finding.faults for finding in rest), "fault")
        lines.append(f"    The report has {count(len(rest), 'more finding')}, with {faults}.")
    unexplained = sum(mutant.status is Status.MISSED and not mutant.cause for mutant in report.mutants)
    if unexplained and report.settings.explain:
        lines.append(f"    No cause was found for {count(unexplained, 'fault')}.")
    return "\n".join(["Findings:", *lines]) if lines else ""


def false_kills(report: Report, most: int | None = None) -> str:
    every = report.false_kill_findings or []
    lines = _numbered(report, shown := every[:most])
    if rest := len(every) - len(shown):
        lines.append(f"    The report has {count(rest, 'more finding')}.")
    return "\n".join(["Why correct kernels are rejected:", *lines]) if lines else ""


def _numbered(report: Report, findings: Sequence[Finding | FalseKillFinding]) -> list[str]:
    lines = []
    for number, finding in enumerate(findings, 1):
        lines.append(wrapped(f"{number:2}. ", f"[{finding_label(report, finding)}] {finding.text}"))
        # A finding in the terms of a library's tests does not count its own faults.
        size = (
            f" ({count(finding.faults, 'fault')})" if report.search and isinstance(finding, Finding) else ""
        )
        lines.append(wrapped("    ", f"{remedy_label(finding)}{size}: {finding.remedy}"))
    return lines


def remedy_label(finding: Finding | FalseKillFinding) -> str:
    return "Remedy" if finding.tried else "Hint, not tried"


def finding_label(report: Report, finding: Finding | FalseKillFinding) -> str:
    names_problem = finding.problem and report.has_several_problems
    return f"{finding.problem}, {finding.cause}" if names_problem else finding.cause


def wrapped(start: str, text: str) -> str:
    """Wraps `text` for a terminal. The first line begins with `start`, and the others are indented as far."""
    return textwrap.fill(
        text,
        width(),
        initial_indent=start,
        subsequent_indent=" " * len(start),
        break_on_hyphens=False,
        break_long_words=False,
    )


def coverage(report: Report) -> str:
    tables = []
    for entry in report.coverage:
        rows = [[name, sizes_reached(dim.reached), dim.legal] for name, dim in entry.dims.items()]
        rows += [[name, values_reached(x), legal_values(x)] for name, x in entry.tensors.items()]
        rows += [
            [name, ", ".join(x.reached), ", ".join(x.legal)] for name, x in (entry.choices or {}).items()
        ]
        headers = [entry.problem, "reached", *["legal"] * (not report.tests)]  # a library declares nothing
        tables.append(tabulate([row[: len(headers)] for row in rows], headers, disable_numparse=True))
    return "\n\n".join(tables)


def sizes_reached(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes)) if len(sizes) <= 6 else f"{len(sizes)} sizes, {sizes[0]} to {sizes[-1]}"


def values_reached(tensor: TensorCoverage) -> str:
    values = "{:.3g} to {:.3g}".format(*tensor.reached) if tensor.reached else "nothing finite"
    values += "".join(f", {special}" for special in tensor.special or ())
    return f"{values}, {'strided' if tensor.strided else 'contiguous'}"


def legal_values(tensor: TensorCoverage) -> str:
    return tensor.legal + ", any strides" * tensor.may_be_strided


def tolerance(report: Report) -> str:
    if not (data := report.tolerance) or not data.faults + data.controls:
        return ""
    points = [point for point in data.curve if point.tolerance in _SHOWN_TOLERANCES][::-1]
    rows = [["detected", *(rate(point.detected, data.faults) for point in points)]]
    rows += [["false kills", *(rate(point.false_kills, data.controls) for point in points)]]
    headers = ["rtol = atol", *(f"{point.tolerance:.0e}" for point in points)]
    windows = [line for window, part in parts(report) for line in window_lines(part, window)]
    return "\n".join([number_table(headers, rows), *beside_the_curve(report), *windows])


def beside_the_curve(report: Report) -> list[str]:
    others = sum(len(f.controls) for f in report.false_kill_findings or () if f.cause in _NO_TOLERANCE_HELPS)
    return [f"The curve does not show {count(others, 'false kill')}, whose cause is no tolerance."] * (
        others > 0
    )


def window_lines(part: Report, window: Window) -> list[str]:
    """Describes a problem's safe window, and where the present and the advised tolerance lie."""
    if assertion := loosest_assertion(part):
        return [
            _window_line(window),
            f"{variations.uses(assertion)}. The findings advise {advised_tolerance(part, window):.1e}.",
        ]
    now, advised = present(part), advised_tolerance(part, window)
    sentences = [f"The checker's verdicts fit a tolerance of {now}."] if now else []
    sentences += [f"The findings advise {advised:.1e}."] if advised else []
    return [_window_line(window), *[" ".join(sentences)] * bool(sentences)]


def _window_line(window: Window) -> str:
    if not window.exists:
        return (
            f"No safe window for {window.problem}: a correct variant has an error of {window.low:.1e}, and "
            f"the error of {count(window.overlap, 'exposed fault')} is no larger."
        )
    top = f"to {window.high:.1e}" if window.high < UNBOUNDED else "and up"
    meaning = "It passes every correct variant, and no fault that these inputs expose."
    return f"Safe window for {window.problem}: {window.low:.1e} {top}. {meaning}"


def varying_verdicts(report: Report) -> tuple[str, list[list[str]]]:
    """Returns a sentence on repeated runs, and a row for each verdict that varied, the rarest first."""
    repeated = [(entry, entry.repeats) for entry in report.entries if entry.repeats]
    varied = [(entry, odds) for entry, odds in repeated if entry.varies]
    rows = [
        [
            entry.id,
            "control" if entry.benign else "fault",
            f"{odds.rejections} of {odds.runs}",
            "{:.1%} to {:.1%}".format(*odds.interval),
            "" if entry.benign else f"{odds.runs_for_99} (at most {odds.runs_for_99_at_most})",
        ]
        for entry, odds in sorted(varied, key=lambda pair: pair[1].probability)[:_MOST_ROWS]
    ]
    runs = sorted({odds.runs for _, odds in repeated}) or [0]
    each = f"{runs[0]} to {runs[-1]}" if len(runs) > 1 else runs[0]
    title = f"In {each} runs each, {len(varied)} of {len(repeated)} verdicts varied."
    races = [entry for entry in report.mutants if entry.family == "sync" and entry.status in FAULTS]
    if any(entry.varies for entry in races):
        mean = sum(e.repeats.probability if e.repeats else e.status is Status.DETECTED for e in races)
        title += f" On average, a run detects {mean:.1f} of the {count(len(races), 'fault')} in sync."
    return title if repeated else "", rows


def repeats(report: Report) -> str:
    title, rows = varying_verdicts(report)
    return f"{title}\n{tabulate(rows, VARYING_HEADERS, disable_numparse=True)}" if rows else title


def warnings(report: Report) -> list[str]:
    lines = []
    if not scores.overall(report).possible_faults:
        lines.append("no fault was judged, so there is no detection rate.")
    for original in report.originals:
        if original.status is Status.FALSE_KILL:
            lines.append(f"the checker rejects the correct {original.file}, so its faults are skipped.")
        elif original.status is Status.SKIPPED:
            lines.append(f"the checker never calls the correct {original.file}, so its faults are skipped.")
        elif original.rejections:
            lines.append(
                f"the checker's verdict varies: it rejected the correct {original.file} in "
                f"{original.rejections} of {original.runs} runs. Faults ran on seeds at which it accepts it."
            )
    if report.settings.repeats > 1 and not any(original.inputs_vary for original in report.originals):
        lines.append("the checker passes the same inputs whatever the seed, so repeats vary only the timing.")
    for entry in report.coverage:
        illegal = [f"{name} {dim.outside}" for name, dim in entry.dims.items() if dim.outside]
        illegal += [f"{name} {tensor.outside}" for name, tensor in entry.tensors.items() if tensor.outside]
        for name, choice in (entry.choices or {}).items():
            illegal += [f"{name} is {label}" for label in choice.reached if label not in choice.legal][:1]
        illegal += [f"`where` does not allow {entry.outside}"] * bool(entry.outside)
        if illegal:
            risk = f"where a correct kernel may fail: {listed(illegal)}"
            lines.append(f"the checker leaves the legal domain of {entry.problem}, {risk}.")
    if report.tests and (failing := report.tests.failing_elsewhere):
        lines.append(f"left out tests that fail without reaching the mutated files: {listed(failing[:5])}.")
    if report.tests and (unpassed := report.tests.unpassed_arguments):
        names = [f"{argument.name} to {argument.function}" for argument in unpassed]
        more = f", nor {len(names) - _MOST_ROWS} more in report.json" * (len(names) > _MOST_ROWS)
        lines.append(f"no test passes {', '.join(names[:_MOST_ROWS])}{more}. Only the defaults are tested.")
    return [f"WARNING: {line}" for line in lines]
