"""Compares a report with its baseline, which is an earlier report of the same checker."""

import fnmatch
from collections.abc import Iterator
from dataclasses import dataclass

from mutkern.model import FAULTS, Status
from mutkern.report import text
from mutkern.report.schema import Entry, Report
from mutkern.words import count

_VERSIONS = ("mutkern", "nvrtc", "triton", "torch")


@dataclass(frozen=True)
class Remark:
    """One failure of a gate, or a notice that does not fail it."""

    text: str
    id: str | None = None  # of the variant that it is about
    fails: bool = True


def regressions(report: Report, baseline: Report) -> Iterator[Remark]:
    new, old = report.environment, baseline.environment
    if (new.device, new.architecture) != (old.device, old.architecture):
        devices = f"{text.device_name(old)}, not {text.device_name(new)}"
        yield Remark(f"the baseline is from another device, so verdicts cannot be compared: {devices}")
        return
    if not baseline.complete:
        yield Remark("the baseline is of an incomplete run")
    if other := [name for name in _VERSIONS if new.versions.get(name) != old.versions.get(name)]:
        yield Remark(f"the baseline was made with another version of {', '.join(other)}", fails=False)
    if report.settings.seed != baseline.settings.seed:
        yield Remark(f"the baseline was made with another seed, {baseline.settings.seed}", fails=False)
    yield from _lost_faults(report, baseline)
    rejected = {control.id for control in baseline.controls if control.status is Status.FALSE_KILL}
    for control in report.controls:
        if control.status is Status.FALSE_KILL and control.id not in rejected:
            yield Remark(f"{control.id} {_place(control)} is a new false kill", control.id)
    rejected = {original.file for original in baseline.originals if original.rejections}
    for original in report.originals:
        if original.rejections and original.file not in rejected:
            yield Remark(f"the checker has begun to reject the correct {original.file}")


def _lost_faults(report: Report, baseline: Report) -> Iterator[Remark]:
    """Finds the faults that the baseline detected and the report does not."""
    now, before = _verdicts(report), _verdicts(baseline)
    compared = edited = unselected = 0
    needs_some = not report.is_only_changed_lines
    for old in baseline.mutants:
        was_detected = old.status is Status.DETECTED
        if (new := now.get(old.id)) is not None:
            compared += before[old.id].status in FAULTS
            # A mutant that was the duplicate of a detected fault may now have a verdict of its own.
            is_own_miss = new.id == old.id and new.status is Status.MISSED
            is_lost = was_detected and new.status is not Status.DETECTED
            if is_lost or (is_own_miss and before[old.id].status is Status.DETECTED):
                why = f": {new.reason}" if new.reason and new.status is not Status.MISSED else ""
                yield Remark(f"{old.id} {_place(new)} was detected, and now is {new.status}{why}", old.id)
        elif not was_detected:
            continue
        elif not _would_select(report, old):
            unselected += 1
        elif old.file in report.sources and report.sources[old.file] == baseline.sources.get(old.file):
            yield Remark(f"{old.id} {_place(old)} was detected, and is no longer made from the same source")
        else:
            edited += 1
    if edited:
        lost = count(edited, "detected fault")
        yield Remark(f"edits to the source have removed {lost} of the baseline", fails=False)
    if unselected:
        lost = count(unselected, "detected fault")
        yield Remark(f"this run did not select {lost} of the baseline", fails=False)
    if not compared:
        yield Remark("this run and the baseline have no fault in common", fails=needs_some)


def _verdicts(report: Report) -> dict[str, Entry]:
    """Maps each id to the entry that has its verdict. A duplicate has that of the variant it repeats."""
    entries = {entry.id: entry for entry in report.entries}
    return {id: entries.get(entry.duplicate_of or id, entry) for id, entry in entries.items()}


def _would_select(report: Report, entry: Entry) -> bool:
    settings = report.settings
    return (
        not (settings.sample or settings.shard or report.is_only_changed_lines)
        and entry.family in (settings.family or [entry.family])
        and any(fnmatch.fnmatch(entry.rule, glob) for glob in settings.rule or ["*"])
    )


def _place(entry: Entry) -> str:
    return f"({entry.file}:{entry.line})"
