"""Joins the reports of shards into the report that one whole run would have given."""

import collections
import re
from collections.abc import Sequence

from msgspec import UNSET
from msgspec.structs import asdict, replace

from mutkern.errors import MutkernError
from mutkern.model import Reason
from mutkern.report import scores
from mutkern.report.schema import Entry, Report, Run, Shard
from mutkern.words import listed, same_code_as

# The results of a variant that was never run. A merge gives them to the duplicates that it finds.
_NO_RESULTS: dict[str, object] = {
    **dict.fromkeys(("witness", "severity", "symptom", "how", "error", "repeats")),
    **dict.fromkeys(("exposed", "cause", "explanation", "test")),
    **{"inputs_tried": 0, "tests_run": 0, "changes_bits": False},
}


def merge(shards: Sequence[tuple[str, Report]]) -> Report:
    """Merges the reports of all shards of one audit. Each comes with a name to use in error messages."""
    ordered = _in_order(shards)
    entries, codes = list[Entry](), dict[str, str]()
    for report, shard in ordered:
        by_id = {entry.id: entry for entry in report.entries}
        entries += [by_id[id] for id in shard.ids]
        codes |= shard.codes
    if len({entry.id for entry in entries}) < len(entries):
        raise MutkernError("two of the shards have the same mutant")
    (first, _), *_ = ordered
    provenance = replace(first.provenance, command=whole_command(first))
    head = replace(first, settings=replace(first.settings, shard=None), provenance=provenance, shard=UNSET)
    head.search = next((report.search for report, _ in ordered if report.search), UNSET)
    try:
        return scores.assemble(head, _mark_duplicates(entries, codes))
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise MutkernError(f"the shards are damaged: their causes do not fit together ({error!r})") from None


def whole_command(shard: Run) -> str:
    return re.sub(r" --shard \d+/\d+", "", shard.provenance.command, count=1)


def _in_order(shards: Sequence[tuple[str, Report]]) -> list[tuple[Report, Shard]]:
    """Sorts the shards, and checks that they are all of the shards of one audit."""
    found, places = [], []
    for name, report in shards:
        if not (report.settings.shard and report.shard):
            raise MutkernError(f"{name}: this is not a shard; it was made without --shard")
        if sorted(report.shard.ids) != sorted(entry.id for entry in report.entries):
            raise MutkernError(f"{name}: it is damaged: it does not have the mutants that it lists")
        found.append((report, report.shard))
        places.append((name, report.settings.shard, _identity(report, report.shard)))
    return [found[index] for index in in_order(places, "audit")]


def in_order(shards: Sequence[tuple[str, Sequence[int], dict[str, object]]], whole: str) -> list[int]:
    """Takes the name, the K and N, and the identity of each shard. Returns their indices, sorted by K."""
    found, expected = dict[int, int](), dict[str, object]()
    for position, (name, (index, count), own) in enumerate(shards):
        identity = {"the number of shards": count} | own
        expected = expected or identity
        if what := next((key for key in identity | expected if identity.get(key) != expected.get(key)), None):
            raise MutkernError(
                f"{shards[0][0]} and {name} are not shards of one {whole}: they differ in {what}"
            )
        if not 1 <= index <= count:
            raise MutkernError(f"{name}: it is damaged: there is no shard {index}/{count}")
        if index in found:
            raise MutkernError(f"{shards[found[index]][0]} and {name} are both shard {index}/{count}")
        found[index] = position
    if len(found) < count:
        missing = [index for index in range(1, min(count, len(shards) + 20) + 1) if index not in found]
        raise MutkernError(f"missing: shard {listed([f'{index}/{count}' for index in missing])}")
    return [found[index] for index in sorted(found)]


def _identity(report: Report, shard: Shard) -> dict[str, object]:
    """Returns what all shards of one audit have in common. The keys are the words for an error message."""
    environment = report.environment
    return {
        **{f"the {name}": digest for name, digest in report.provenance.hashes.items()},
        **{
            f"the setting {name}": value for name, value in asdict(report.settings).items() if name != "shard"
        },
        "the device": (environment.device, environment.hardware, environment.architecture),
        **{f"the version of {name}": release(name, v) for name, v in environment.versions.items()},
        "the mutants of the whole audit": shard.whole,
        "which originals the checker accepts": [(o.file, o.status) for o in report.originals],
    }


def release(name: str, version: str) -> str:
    """Drops Python's patch number, which may differ between the machines of one CI matrix."""
    return version.rpartition(".")[0] if name == "python" else version


def _mark_duplicates(entries: list[Entry], codes: dict[str, str]) -> list[Entry]:
    """Finds the variants that have the same code as a variant of another shard.

    The variant that is kept is the one that a whole run keeps: a control that measures the noise, else any
    other control, else the first mutant.
    """
    groups = collections.defaultdict(list)
    for entry in sorted(entries, key=lambda entry: (entry.held_out is not False, not entry.benign)):
        if entry.id in codes:
            groups[codes[entry.id]].append(entry.id)
    kept = {id: first for first, *others in groups.values() for id in others}
    return [_duplicate(entry, kept[entry.id]) if entry.id in kept else entry for entry in entries]


def _duplicate(entry: Entry, kept: str) -> Entry:
    cleared = {name: value for name, value in _NO_RESULTS.items() if getattr(entry, name) is not UNSET}
    return replace(entry.set_aside(Reason.SAME_AS_VARIANT, same_code_as(kept)), duplicate_of=kept, **cleared)
