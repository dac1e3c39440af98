"""Holds a report to an earlier one."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterator
from typing import NamedTuple

from mutkern.files import Json
from mutkern.model import FAULTS
from mutkern.report import scores, text
from mutkern.report.gate import is_only_changed_lines
from mutkern.words import count, same_code_as


class Remark(NamedTuple):
    fails: bool
    text: str
    id: str | None = None


def regressions(report: Json, baseline: Json) -> Iterator[Remark]:
    here, there = (
        text.device_line(each["environment"]).removeprefix("Device: ") for each in (report, baseline)
    )
    if any(report["environment"][key] != baseline["environment"][key] for key in ("device", "architecture")):
        yield Remark(
            True, f"the baseline is from another device, so verdicts cannot be compared: {there}, not {here}"
        )
        return
    if not baseline["complete"]:
        yield Remark(True, "the baseline is of an incomplete run")
    ours, theirs = (each["environment"]["versions"] for each in (report, baseline))
    if other := [
        name for name in ("mutkern", "nvrtc", "triton", "torch") if ours.get(name) != theirs.get(name)
    ]:
        yield Remark(False, f"the baseline was made with another version of {', '.join(other)}")
    if report["settings"]["seed"] != baseline["settings"]["seed"]:
        yield Remark(False, f"the baseline was made with another seed, {baseline['settings']['seed']}")
    yield from _lost_faults(report, baseline)
    rejected = {control["id"] for control in baseline["controls"] if control["status"] == "rejected"}
    for control in report["controls"]:
        if control["status"] == "rejected" and control["id"] not in rejected:
            yield Remark(True, f"{_name(control)} is a new false kill", control["id"])
    rejected = {original["file"] for original in baseline["originals"] if original["rejections"]}
    for original in report["originals"]:
        if original["rejections"] and original["file"] not in rejected:
            yield Remark(True, f"the checker has begun to reject the correct {original['file']}")


def _lost_faults(report: Json, baseline: Json) -> Iterator[Remark]:
    now, before = _verdicts(report), _verdicts(baseline)
    compared = gone = unasked = 0
    for old in baseline["mutants"]:
        is_own = old["status"] == "detected"
        if (new := now.get(old["id"])) is not None:
            compared += before[old["id"]]["status"] in FAULTS
            # A duplicate's verdict counts once, with whichever variant now stands for it.
            is_watched = is_own or (before[old["id"]]["status"] == "detected" and new["status"] == "missed")
            if is_watched and new["status"] != "detected" and (is_own or new["id"] == old["id"]):
                why = f": {new['reason']}" if new["reason"] and new["status"] != "missed" else ""
                place = _name({**new, "id": old["id"]})
                yield Remark(True, f"{place} was detected, and now is {new['status']}{why}", old["id"])
        elif is_own and not _would_select(report, old):
            unasked += 1
        elif is_own and report["sources"].get(old["file"], False) == baseline["sources"].get(old["file"]):
            yield Remark(
                True, f"{_name(old)} was detected, and is no longer made, though its file is the same"
            )
        else:
            gone += is_own
    if gone:
        yield Remark(
            False, f"{count(gone, 'detected fault')} of the baseline went with changes to the source"
        )
    if unasked:
        yield Remark(False, f"this run did not select {count(unasked, 'detected fault')} of the baseline")
    if not compared:
        yield Remark(not is_only_changed_lines(report), "this run and the baseline have no fault in common")


def _verdicts(report: Json) -> dict[str, Json]:
    """By id. A duplicate has the entry of the variant that stands for it."""
    entries = scores.entries_of(report)
    firsts = {same_code_as(entry["id"]): entry for entry in entries}
    return {e["id"]: firsts.get(e["reason"], e) if e["status"] == "duplicate" else e for e in entries}


def _would_select(report: Json, entry: Json) -> bool:
    settings = report["settings"]
    return (
        not (settings["sample"] or settings.get("shard") or is_only_changed_lines(report))
        and entry["family"] in (settings["family"] or [entry["family"]])
        and any(fnmatch.fnmatch(entry["rule"], glob) for glob in settings["rule"] or ["*"])
    )


def _name(entry: Json) -> str:
    return f"{entry['id']} ({entry['file']}:{entry['line']})"
