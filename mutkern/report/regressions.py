"""Compares a report with its baseline, which is an earlier report of the same checker."""

import collections
import fnmatch
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from mutkern.model import FAULTS, UNPROVED, Reason, Status
from mutkern.report import text
from mutkern.report.odds import chance_of_fall, odds
from mutkern.report.schema import Entry, Report
from mutkern.words import count

_VERSIONS = ("mutkern", "nvrtc", "triton", "torch")
# It is strict because a gate makes many comparisons, and a race's odds drift with the load on the GPU.
_SIGNIFICANCE = 1e-5


@dataclass(frozen=True)
class Remark:
    """One failure of a gate, or a notice that does not fail it."""

    text: str
    id: str | None = None  # of the variant that it is about
    fails: bool = True


def regressions(report: Report, baseline: Report, allow_new_silences: bool) -> Iterator[Remark]:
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
    yield from _dropped_files(report, baseline)
    yield from _lost_faults(report, baseline)
    yield from _new_silences(report, baseline, allow_new_silences)
    yield from _uncovered_faults(report, baseline)
    rejected = {control.id for control in baseline.controls if control.status is Status.FALSE_KILL}
    for control in report.controls:
        if control.status is Status.FALSE_KILL and control.id not in rejected:
            yield _new_false_kill(report, baseline, control)
    rejected = {original.file for original in baseline.originals if original.rejections}
    for original in report.originals:
        if original.rejections and original.file not in rejected:
            yield Remark(f"the checker has begun to reject the correct {original.file}")
    for file in report.uncalled_originals:
        if file not in baseline.uncalled_originals and not _has_uncalled_mutants(baseline, file):
            yield Remark(f"the checker no longer calls the correct {file}")


def _has_uncalled_mutants(report: Report, file: str) -> bool:
    """Version 0.1.0 called such an original accepted, so only its mutants tell."""
    return any(m.file == file and m.reason_code is Reason.ORIGINAL_NOT_CALLED for m in report.mutants)


def _dropped_files(report: Report, baseline: Report) -> Iterator[Remark]:
    counted = (*FAULTS, *[Status.UNDECIDED] * baseline.counts_undecided)
    files = collections.Counter(old.file for old in _dropped(report, baseline) if old.status in counted)
    for file, number in files.items():
        yield Remark(f"{file} is no longer audited, and the baseline counts {count(number, 'mutant')} of it")


def _dropped(report: Report, baseline: Report) -> list[Entry]:
    """Finds the baseline's mutants whose files this run was not given."""
    ids, problems = {entry.id for entry in report.entries}, {o.problem for o in report.originals}
    files = {*report.sources, *(report.settings.mutate or ()), *(entry.file for entry in report.entries)}
    # The report of a sample says nothing of a problem from which no mutant was drawn.
    has_every_problem = bool(report.settings.mutate) or not report.settings.sample
    return [
        old
        for old in baseline.mutants
        if old.id not in ids and old.file not in files and _passes_filters(report, old)
        if has_every_problem or old.problem in problems
    ]


def _new_silences(report: Report, baseline: Report, are_allowed: bool) -> Iterator[Remark]:
    before = {entry.id: entry for entry in baseline.entries}
    for entry in report.entries:
        # A baseline of a part of the mutants may lack one that was silenced all along.
        if entry.reason_code is not Reason.SILENCED or _has_same_source(report, baseline, entry.file):
            continue
        if (old := before.get(entry.id)) is None or old.reason_code is not Reason.SILENCED:
            was = f"was {old.status}, and now is" if old else "is new, and is"
            hint = "" if are_allowed else ". --allow-new-silences accepts that"
            yield Remark(f"{entry.id} {_place(entry)} {was} silenced{hint}", entry.id, fails=not are_allowed)


def _uncovered_faults(report: Report, baseline: Report) -> Iterator[Remark]:
    judged = {id for id, entry in baseline.verdicts.items() if entry.status in FAULTS}
    faults = {mutant.id for mutant in report.mutants if mutant.status in FAULTS}
    if not faults <= judged:
        share = f"{len(faults & judged)} of this run's {count(len(faults), 'fault')}"
        yield Remark(f"the baseline covers only {share}, and says nothing of the others", fails=False)


def _lost_faults(report: Report, baseline: Report) -> Iterator[Remark]:
    """Finds the faults that the baseline detected and the report does not."""
    now, before = report.verdicts, baseline.verdicts
    compared = edited = unselected = 0
    needs_some, dropped = not report.is_only_changed_lines, {old.id for old in _dropped(report, baseline)}
    for old in baseline.mutants:
        was_detected = old.status is Status.DETECTED
        if (new := now.get(old.id)) is not None:
            compared += before[old.id].status in FAULTS
            if new.reason_code is Reason.SILENCED and not _has_same_source(report, baseline, new.file):
                continue  # `_new_silences` names it
            # A mutant that was the duplicate of a detected fault may now have a verdict of its own.
            is_own_miss = new.id == old.id and new.status is Status.MISSED
            is_lost = was_detected and new.status is not Status.DETECTED
            if is_lost or (is_own_miss and before[old.id].status is Status.DETECTED):
                yield _lost_fault(replace(before[old.id], id=old.id), new)
        elif not was_detected or old.id in dropped:
            continue
        elif not _would_select(report, old):
            unselected += 1
        elif _has_same_source(report, baseline, old.file):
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


def _lost_fault(old: Entry, new: Entry) -> Remark:
    """A fault that the baseline detected no longer is. That fails, unless chance explains it."""
    why = f": {new.reason}" if new.reason and new.status is not Status.MISSED else ""
    text = f"{old.id} {_place(new)} was detected, and now is {new.status}{why}"
    before, after = old.repeats or odds(1, 1), new.repeats or odds(0, 1)
    may_vary = (old.varies or after.rejections) and new.reason_code in (None, *UNPROVED)
    if may_vary and chance_of_fall(before, after) > _SIGNIFICANCE:
        counts = f"in {after.rejections} of {after.runs} runs, against {before.rejections} of {before.runs}"
        return Remark(f"{text}. That can be chance: the checker rejected it {counts}", old.id, fails=False)
    return Remark(text, old.id)


def _new_false_kill(report: Report, baseline: Report, control: Entry) -> Remark:
    """A checker that rejects a control now and then is no worse than before, unless it was edited."""
    hashes = (run.provenance.hashes.get("checker") for run in (report, baseline))
    is_unchanged = len(set(hashes)) == 1 and _has_same_source(report, baseline, control.file)
    old = baseline.verdicts.get(control.id)
    if control.repeats and control.varies and old and (is_unchanged or old.varies):
        how_often = f"in {control.repeats.rejections} of {control.repeats.runs} runs"
        return Remark(
            f"{control.id} {_place(control)} is rejected by chance, {how_often}", control.id, fails=False
        )
    return Remark(f"{control.id} {_place(control)} is a new false kill", control.id)


def _has_same_source(report: Report, baseline: Report, file: str) -> bool:
    return file in report.sources and report.sources[file] == baseline.sources.get(file)


def _would_select(report: Report, entry: Entry) -> bool:
    is_part = report.settings.sample or report.settings.shard or report.is_only_changed_lines
    return not is_part and _passes_filters(report, entry)


def _passes_filters(report: Report, entry: Entry) -> bool:
    families, globs = report.settings.family or [entry.family], report.settings.rule or ["*"]
    return entry.family in families and any(fnmatch.fnmatch(entry.rule, glob) for glob in globs)


def _place(entry: Entry) -> str:
    return f"({entry.file}:{entry.line})"
