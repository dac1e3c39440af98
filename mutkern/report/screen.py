"""What an audit prints: one screen, or with --verbose all that its report has."""

import shlex
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

from mutkern.model import Status
from mutkern.report import advice, comparison, next_step, patch_summary, summary, text, timing, variations
from mutkern.report.gaps import count_gaps, describe_gaps
from mutkern.report.schema import Comparison, Entry, Report, Timing
from mutkern.words import count, listed

_SCREEN = 40  # lines
_TOP_FINDINGS, _FEW = 3, 3
# Such an entry means that the numbers cannot be trusted, so some are shown however full the screen is.
_ALARMING = (Status.ERROR, Status.INVALID_CONTROL)


class Folders(NamedTuple):
    """Where the things are that the output points to."""

    files: Path  # the audited files
    page: Path
    stored: Path  # the JSON, or its folder


def render(report: Report | Comparison, folders: Folders, verbose: bool) -> str:
    if timing.timings(report):
        return _joined(_timers(report, folders, verbose))
    if isinstance(report, Comparison):
        return _joined(_comparison(report, folders, verbose))
    ending = [f"{summary.headline(report)} Report: {folders.page / 'report.html'}"]
    ending += [] if verbose else [f"All findings and lists: {_verbose_command(folders.stored)}"]
    ending = ["\n".join([*ending, *_next_step(report, folders)])]
    ending = [*_library(report, folders.page, verbose), *ending]
    if verbose:
        return _joined([*_everything(report, folders.files), *ending])
    for most in (_TOP_FINDINGS - bool(report.false_kill_findings), _TOP_FINDINGS - 1):
        parts = _essentials(report, most)
        if (room := _SCREEN - _height(_joined([*parts, *ending]))) >= 0:
            break
    return _joined([*parts, *_lists(report, folders.files, room), *ending])


def rates_so_far(report: Report | Comparison) -> str:
    if isinstance(report, Comparison):
        return _comparison_table(report)
    table = text.number_table(*summary.family_table(report))
    return "\n".join([table, *summary.intervals_note(report, each_family=False)])


def _comparison_table(report: Comparison) -> str:
    columns, rows = comparison.table(report)
    return text.number_table(list(map("\n".join, columns)), rows)


def _joined(parts: list[str]) -> str:
    return "\n\n".join(filter(None, parts))


def _height(part: str) -> int:
    """Counts the rows that a text takes, where the terminal wraps its long lines."""
    return sum(1 + max(len(line) - 1, 0) // text.width() for line in part.splitlines())


def _rates(report: Report, verbose: bool) -> list[str]:
    table = text.number_table(*summary.family_table(report))
    notes = [*summary.range_note(report), *summary.simulation_note(report)]
    notes += summary.intervals_note(report, each_family=verbose)
    return [
        "\n".join(summary.heading(report, not verbose)),
        "\n".join([table, *notes]),
        _unaudited(report, verbose),
    ]


def _unaudited(run: Report | Comparison, verbose: bool) -> str:
    return text.unaudited_table(summary.unaudited_rows(run), None if verbose else _FEW + 2)


def _essentials(report: Report, most_findings: int) -> list[str]:
    notes = summary.left_out_lines(report)
    notes = [" ".join(notes)] if 0 < len(" ".join(notes)) <= text.width() else notes
    notes += summary.undecided_lines(report)
    notes += count_gaps(report.gaps or [])
    if names := [kernel.name for kernel in report.unreached_kernels or ()]:
        rest = [f"{len(names) - _FEW} more"] * (len(names) > _FEW)
        notes.append(f"Kernels that no test reaches: {listed([*names[:_FEW], *rest])}.")
    notes += filter(None, [advice.varying_verdicts(report)[0]])
    warnings = advice.warnings(report)
    notes += warnings[:_FEW] + [f"WARNING: and {len(warnings) - _FEW} more."] * (len(warnings) > _FEW)
    return [
        *_rates(report, False),
        "\n".join(notes),
        advice.findings(report, most_findings),
        advice.false_kills(report, 1),
    ]


def _lists(report: Report, folder: Path, room: int) -> list[str]:
    """Returns the lists that fit whole. Of the others, a few entries are shown if no finding covers them."""
    explained = {Status.MISSED: report.findings, Status.FALSE_KILL: report.false_kill_findings}
    parts = []
    for title, entries in summary.sections(report).items():
        status = entries[0].status
        part = _list(title, entries, folder, _SCREEN)
        if _height(part) >= room:
            part = _list(title, entries, folder, _FEW)
            is_covered = explained.get(status) or status is Status.UNDECIDED
            if status not in _ALARMING and (is_covered or _height(part) >= room):
                continue
        parts.append(part)
        room -= _height(part) + 1
    return parts


def _list(title: str, entries: list[Entry], folder: Path, most: int | None = None) -> str:
    if entries[0].status is not Status.UNDECIDED:
        return text.titled_list(title, entries, folder, most=most)
    groups = summary.by_reason(entries).items()
    return "\n".join(
        text.titled_list(f"Undecided mutants: {why}", own, folder, most=most) for why, own in groups
    )


def _everything(report: Report, folder: Path) -> list[str]:
    parts = [*_rates(report, True), "\n".join(summary.left_out_lines(report))]
    parts += ["\n".join([*advice.warnings(report), *describe_gaps(report.gaps or [])])]
    if unreached := report.unreached_kernels:
        places = [[text.place(kernel, folder), kernel.name] for kernel in unreached]
        parts.append(f"Kernels that no test reaches ({len(places)}):\n{tabulate(places, tablefmt='plain')}")
    explanations = (advice.findings, advice.false_kills, advice.repeats, advice.tolerance, advice.coverage)
    parts += [part(report) for part in explanations]
    sections = summary.sections(report, with_undecided=True)
    return parts + [_list(title, entries, folder) for title, entries in sections.items()]


def _library(report: Report, folder: Path, verbose: bool) -> list[str]:
    """Returns the parts on the suspected bugs and on the patch. `folder` has the two patches."""
    if not (search := report.search):
        return []
    parts = ["\n".join(patch_summary.search_lines(search))] * verbose
    if suspects := search.suspects[: None if verbose else 1]:
        lines = [f"Suspected bugs in the library ({len(search.suspects)}):"]
        lines += [advice.wrapped(f"{n:2}. ", variations.suspicion(s)) for n, s in enumerate(suspects, 1)]
        parts.append("\n".join([*lines, f"    {patch_summary.reproduce_command(suspects, folder)}"]))
    if verbose and (patch := search.patch):
        changes = [advice.wrapped("  - ", change) for change in patch.changes]
        parts.append("\n".join(["The patch for the tests:", *changes, patch_summary.proof(patch)]))
    return [*parts, *patch_summary.why_no_patch(search)]


def _verbose_command(stored: Path) -> str:
    return shlex.join(["mutkern", "report", str(stored), "--verbose"])


def _next_step(report: Report, folders: Folders) -> list[str]:
    if patch := patch_summary.patch_of(report):
        return [
            f"{patch_summary.gain(report, patch)} Next, apply it:",
            f"  {patch_summary.apply_command(folders.page)}",
        ]
    miss = next_step.first_miss(report)
    if miss and (command := next_step.replay_command(report, miss, folders.files)):
        return ["Next, see how one of the missed faults goes wrong:", f"  {command}"]
    return []


def _comparison(report: Comparison, folders: Folders, verbose: bool) -> list[str]:
    table = _comparison_table(report)
    lines = [summary.heading(report, not verbose), [table, *summary.simulation_note(report)]]
    lines.append([_unaudited(report, verbose)])
    parts = ["\n".join(own) for own in (*lines, comparison.notes(report, with_files=verbose))]
    ending = [f"Report: {folders.page / 'comparison.html'}"]
    if verbose:
        for checker in report.checkers:
            entries = [variant.entry_of(checker.name) for variant in report.variants]
            for status, title in (
                (Status.MISSED, "Faults that {} misses"),
                (Status.FALSE_KILL, "False kills of {}"),
            ):
                own = [entry for entry in entries if entry.status is status]
                parts.append(text.titled_list(title.format(checker.name), own, folders.files))
    elif wrong := sum(
        len(v.rejected_by) != (0 if v.benign else len(report.checkers)) for v in report.variants
    ):
        ending.append(f"Next, list the {count(wrong, 'variant')} that some checker gets wrong:")
        ending.append(f"  {_verbose_command(folders.stored)}")
    return [*parts, "\n".join(ending)]


def _timers(report: Report | Comparison, folders: Folders, verbose: bool) -> list[str]:
    timers, were_tried = timing.timings(report), report.settings.explain
    parts = ["\n".join([text.device_line(report.environment), *timing.notes(report)])]
    if isinstance(report, Report):
        ending = f"{timing.headline(timers[0])} Report: {folders.page / 'report.html'}"
        return [*parts, *_timer(timers[0], were_tried, verbose), ending]
    parts.append(text.number_table(*timing.summary_table(timers)))
    ending = f"Report: {folders.page / 'comparison.html'}"
    if verbose:
        for timer in timers:
            parts += [f"{timer.name}:", *_timer(timer, were_tried, verbose)]
        return [*parts, ending]
    names = {timer.name: [finding.weakness for finding in timer.findings] for timer in timers}
    parts.append("\n".join(advice.wrapped(f"{name}: ", ", ".join(own)) for name, own in names.items() if own))
    return [*parts, f"{ending}\nAll readings and remedies: {_verbose_command(folders.stored)}"]


def _timer(timer: Timing, were_tried: bool, verbose: bool) -> list[str]:
    rejections = (f"{probe.name}: {probe.message}" for probe in timer.probes if probe.message and verbose)
    lines = []
    for number, (findings, remedy) in enumerate(timing.by_remedy(timer, were_tried), 1):
        texts = [f"{finding.weakness}: {finding.text}" for finding in findings]
        if not verbose and len(findings) > 1 and all(f.probes == [f.weakness] for f in findings):
            texts = [f"It is fooled by {listed([finding.weakness for finding in findings])}."]
        first, *rest = [*texts, remedy] if verbose else [" ".join([*texts, remedy])]
        lines += [
            advice.wrapped(f"{number:2}. ", first),
            *(advice.wrapped("    ", own) for own in rest if own),
        ]
    return [
        text.number_table(*timing.probe_table(timer)),
        advice.wrapped("", " ".join(timing.conditions(timer))),
        "\n".join(advice.wrapped("Rejected ", line) for line in rejections),
        "\n".join(lines),
    ]
