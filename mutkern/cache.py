"""A content-addressed store on disk, shared by all workers and runs."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from mutkern.files import require_writable, write_atomically


def root() -> Path:
    if moved := os.environ.get("MUTKERN_CACHE"):
        return Path(moved).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mutkern"


def digest(*parts: object) -> str:
    """A hash of JSON-like values that is the same on every machine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _path(kind: str, key: str) -> Path:
    return root() / kind / key[:2] / key[2:]


def get(kind: str, key: str) -> bytes | None:
    """None if the entry is absent or fails zlib's checksum; either way the caller builds it again."""
    try:
        return zlib.decompress(_path(kind, key).read_bytes())
    except (OSError, zlib.error):
        return None


def put(kind: str, key: str, data: bytes) -> None:
    write_atomically(_path(kind, key), zlib.compress(data, 1))


def share(kind: str, keys: Sequence[str], build: Callable[[int], bytes]) -> list[bytes]:
    """An entry for each key. Workers that want the same ones at once each build a part."""
    entries = [get(kind, key) for key in keys]
    for wait in (False, True):
        for index, key in enumerate(keys):
            if entries[index] is None:
                with _claim(kind, key, wait) as claimed:
                    if claimed:
                        if (entry := get(kind, key)) is None:
                            put(kind, key, entry := build(index))
                        entries[index] = entry
    return [entry for entry in entries if entry is not None]


@contextlib.contextmanager
def _claim(kind: str, key: str, wait: bool) -> Iterator[bool]:
    lock = root() / kind / "locks" / key[:3]
    lock.parent.mkdir(parents=True, exist_ok=True)
    with lock.open("a") as file:
        claimed = True  # on a file system without locks, each worker builds its own
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            claimed = wait or not isinstance(error, BlockingIOError)
        yield claimed


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A folder that the workers of one run share, and that goes with it."""
    require_writable(root())
    with tempfile.TemporaryDirectory(dir=root(), prefix="run-") as folder:
        yield Path(folder)


@functools.cache
def code_version(*packages: str) -> str:
    """Part of the key of cached results, so that none outlives the code that made it."""
    paths = (path for name in packages for path in sorted((Path(__file__).parent / name).rglob("*.py")))
    return digest([path.read_text("utf-8") for path in paths])
