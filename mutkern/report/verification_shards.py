"""Joins the shards of one run of `mutkern verify`."""

import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from mutkern.errors import MutkernError
from mutkern.files import read_text, write_atomically, write_json
from mutkern.report.earlier import COMPARISON, REPORT
from mutkern.report.merge import in_order, release
from mutkern.report.schema import to_json
from mutkern.report.schema.verification import FILE, VERIFY_SCHEMA, Verification

_MOST_BYTES = 2**31
_REPRODUCER = re.compile(r"reproducers/[\w-]+/reproduce\.py")


def is_verification(name: str) -> bool:
    """Whether a shard is one of `mutkern verify`. A folder that also has a report stands for the report."""
    if not (path := Path(name)).is_dir():
        return path.name == FILE
    return (path / FILE).exists() and not any((path / other).exists() for other in (REPORT, COMPARISON))


def merge_verifications(names: Sequence[str], out: Path | None) -> Verification:
    """With `out`, it writes verify.json there, and copies the reproducers."""
    if out is not None:
        (out / FILE).unlink(missing_ok=True)
    files = [Path(name) / FILE if Path(name).is_dir() else Path(name) for name in names]
    shards = [_read(file) for file in files]
    order = in_order([(name, *_place(name, shard)) for name, shard in zip(names, shards, strict=True)], "run")
    total = sum(len(shard.results) for shard in shards)
    for place, index in enumerate(order):
        own = shards[index].shard
        if not own or len(shards[index].results) != len(range(place, own.candidates, len(order))):
            raise MutkernError(f"{files[index]}: it is damaged: it does not have all of its candidates")
    results = [shards[order[n % len(order)]].results[n // len(order)] for n in range(total)]
    whole = Verification(environment=shards[order[0]].environment, results=results)
    if out is not None:
        for file, shard in zip(files, shards, strict=True):
            for result in shard.results:
                if result.reproducer and not _copy(file.parent, out, Path(result.reproducer)):
                    result.reproducer = None
                    result.notes.append(f"Its reproducer was not beside {file}.")
        write_json(out / FILE, to_json(whole))
    return whole


def _read(file: Path) -> Verification:
    try:
        shard = msgspec.json.decode(read_text(file, _MOST_BYTES), type=Verification)
    except (msgspec.DecodeError, RecursionError) as error:
        raise MutkernError(f"{file}: it is damaged: {error}") from None
    if shard.schema != VERIFY_SCHEMA:
        raise MutkernError(
            f"{file}: this is schema {shard.schema}; this version of mutkern reads schema {VERIFY_SCHEMA}"
        )
    if not all(_REPRODUCER.fullmatch(result.reproducer) for result in shard.results if result.reproducer):
        raise MutkernError(f"{file}: it is damaged: a reproducer lies outside its folder")
    return shard


def _place(name: str, verification: Verification) -> tuple[tuple[int, int], dict[str, object]]:
    if not (shard := verification.shard):
        raise MutkernError(f"{name}: this is not a shard; it was made without --shard")
    environment = verification.environment
    return (shard.index, shard.count), {
        "the number of candidates": shard.candidates,
        **{f"the {what}": digest for what, digest in shard.hashes.items()},
        "the device": (environment.device, environment.hardware, environment.architecture),
        **{f"the version of {tool}": release(tool, v) for tool, v in environment.versions.items()},
    }


def _copy(source: Path, target: Path, script: Path) -> bool:
    for file in (source / script.parent).rglob("*"):
        if file.is_file() and file.resolve().is_relative_to(source.resolve()):
            write_atomically(target / file.relative_to(source), file.read_bytes())
    return (source / script).is_file()
