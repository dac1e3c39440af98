"""Joins the reports of shards into the report that one run would have given."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence

from mutkern.errors import MutkernError
from mutkern.files import Json
from mutkern.report import scores
from mutkern.words import listed, same_code_as

_HEAD = ("environment", "settings", "provenance", "assumptions", "since", "originals", "coverage", "sources")
_LIBRARY_HEAD = ("tests", "unreached_kernels", "autotune")
_RESULTS = ("witness", "severity", "symptom", "how", "error", "repeats", "exposed", "cause", "explanation")


def merge(shards: Sequence[tuple[str, Json]]) -> Json:
    """Each comes with a name for messages."""
    reports = _in_order(shards)
    first, entries, codes = reports[0], list[Json](), dict[str, str]()
    for report in reports:
        own = {entry["id"]: entry for entry in scores.entries_of(report)}
        entries += [own[name] for name in report["shard"]["ids"]]
        codes |= report["shard"]["codes"]
    if len({entry["id"] for entry in entries}) < len(entries):
        raise MutkernError("two of the shards have the same mutant")
    head = {key: first[key] for key in (*_HEAD, *_LIBRARY_HEAD) if key in first}
    head["settings"] = first["settings"] | {"shard": None}
    head["provenance"] = first["provenance"] | {"command": whole_command(first)}
    try:
        return scores.assemble(head, _without_duplicates(entries, codes))
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise MutkernError(f"the shards are damaged: their causes do not fit together ({error!r})") from None


def whole_command(report: Json) -> str:
    return re.sub(r" --shard \d+/\d+", "", report["provenance"]["command"], count=1)


def _in_order(shards: Sequence[tuple[str, Json]]) -> list[Json]:
    by_index: dict[int, tuple[str, Json]] = {}
    for name, report in shards:
        if not (report["settings"].get("shard") and "shard" in report and report["provenance"]):
            raise MutkernError(f"{name}: this is not a shard; it was made without --shard")
        if sorted(report["shard"]["ids"]) != sorted(entry["id"] for entry in scores.entries_of(report)):
            raise MutkernError(f"{name}: it is damaged: it does not have the mutants that it lists")
        ours, theirs = _traits(report), _traits(shards[0][1])
        if differing := next((what for what in ours | theirs if ours.get(what) != theirs.get(what)), None):
            raise MutkernError(
                f"{shards[0][0]} and {name} are not shards of one audit: they differ in {differing}"
            )
        index, count = report["settings"]["shard"]
        if not 1 <= index <= count:
            raise MutkernError(f"{name}: it is damaged: there is no shard {index}/{count}")
        if index in by_index:
            raise MutkernError(f"{by_index[index][0]} and {name} are both shard {index}/{count}")
        by_index[index] = name, report
    if len(by_index) < count:
        missing = [index for index in range(1, min(count, len(shards) + 20) + 1) if index not in by_index]
        raise MutkernError(f"missing: shard {listed([f'{index}/{count}' for index in missing])}")
    return [by_index[index][1] for index in sorted(by_index)]


def _traits(report: Json) -> Json:
    settings, environment = report["settings"], report["environment"]
    return {
        "the number of shards": settings["shard"][1],
        **{f"the {name}": digest for name, digest in report["provenance"]["hashes"].items()},
        **{f"the setting {name}": value for name, value in settings.items() if name != "shard"},
        "the device": [environment[key] for key in ("device", "hardware", "architecture")],
        **{f"the version of {name}": _release(name, v) for name, v in environment["versions"].items()},
        "the mutants that they were cut from": report["shard"]["whole"],
        "which originals the checker accepts": [(o["file"], o["status"]) for o in report["originals"]],
    }


def _release(name: str, version: str) -> str:
    """The machines of one CI matrix may have different patch releases of Python."""
    return version.rpartition(".")[0] if name == "python" else version


def _without_duplicates(entries: list[Json], codes: dict[str, str]) -> list[Json]:
    """No shard could know that another has a variant with the same code. The same one wins as in one run."""
    groups = collections.defaultdict(list)
    for entry in sorted(entries, key=lambda entry: (entry.get("held_out", True), not entry["benign"])):
        if entry["id"] in codes:
            groups[codes[entry["id"]]].append(entry["id"])
    firsts = {name: first for first, *others in groups.values() for name in others}
    return [_duplicate(entry, firsts[entry["id"]]) if entry["id"] in firsts else entry for entry in entries]


def _duplicate(entry: Json, first: str) -> Json:
    blank = dict.fromkeys(_RESULTS) | {"inputs_tried": 0, "changes_bits": False}
    blank |= {"status": "duplicate", "reason": same_code_as(first)}
    return {key: blank.get(key, value) for key, value in entry.items()}
