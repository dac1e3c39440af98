"""A content-addressed store on disk, shared by all workers and runs. Every entry has a checksum."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mutkern.files import cannot_write, require_writable, write_atomically

# Everything lies under this name, so that clearing the cache cannot touch anything else in its folder.
_LAYOUT = "mutkern-1"
_CHECKSUMS = "checksums"
SCRATCH = "scratch"
RUNS = "runs"  # a lock. Nothing is removed from the cache while anyone shares it


def root() -> Path:
    if moved := os.environ.get("MUTKERN_CACHE"):
        return Path(moved).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mutkern"


def place(*names: str) -> Path:
    return root().joinpath(_LAYOUT, *names)


def digest(*parts: object) -> str:
    """A hash of JSON-like values that is the same on every machine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def get(kind: str, key: str) -> bytes | None:
    """None if the entry is absent or fails zlib's checksum; either way the caller builds it again."""
    try:
        return zlib.decompress(place(kind, key[:2], key[2:]).read_bytes())
    except (OSError, zlib.error):
        return None


def put(kind: str, key: str, data: bytes) -> None:
    write_atomically(place(kind, key[:2], key[2:]), zlib.compress(data, 1))


def remember(kind: str, key: str, build: Callable[[], Any]) -> Any:
    """What `build` returns, as JSON gives it back."""
    if (data := get(kind, key)) is None:
        put(kind, key, data := json.dumps(build()).encode())
    return json.loads(data)


def share(kind: str, keys: Sequence[str], build: Callable[[int], bytes]) -> list[bytes]:
    """An entry for each key. Workers that want the same ones at once each build a part."""
    entries = [get(kind, key) for key in keys]
    for wait in (False, True):
        for index, key in enumerate(keys):
            if entries[index] is None:
                with lock(f"{kind}-{key[:3]}", wait=wait) as claimed:
                    if claimed:
                        if (entry := get(kind, key)) is None:
                            put(kind, key, entry := build(index))
                        entries[index] = entry
    return [entry for entry in entries if entry is not None]


@contextlib.contextmanager
def checked_folder(folder: Path) -> Iterator[None]:
    """For what another program caches, and reads without a check. It is emptied if it has been changed."""

    def contents() -> bytes:
        paths = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != _CHECKSUMS)
        return repr([zlib.crc32(path.read_bytes()) for path in paths]).encode()

    with lock(folder.name):
        if not (folder / _CHECKSUMS).is_file() or (folder / _CHECKSUMS).read_bytes() != contents():
            shutil.rmtree(folder, ignore_errors=True)
        yield
        write_atomically(folder / _CHECKSUMS, contents())


@contextlib.contextmanager
def lock(name: str, wait: bool = True, shared: bool = False) -> Iterator[bool]:
    try:
        place("locks").mkdir(parents=True, exist_ok=True)
        file = place("locks", name).open("a+")
    except OSError as error:
        raise cannot_write(root(), error) from None
    with file:
        claimed = True  # on a file system without locks, each worker builds its own
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            claimed = wait or not isinstance(error, BlockingIOError)
        yield claimed


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A folder that goes with its run. One that a killed run leaves goes when the cache is next trimmed."""
    with lock(RUNS, shared=True):
        require_writable(place(SCRATCH))
        with tempfile.TemporaryDirectory(dir=place(SCRATCH), ignore_cleanup_errors=True) as folder:
            yield Path(folder)


@functools.cache
def code_version(*packages: str) -> str:
    """Part of the key of cached results, so that none outlives the code that made it."""
    home = Path(__file__).parent
    paths = (path for name in packages for path in sorted((home / name).rglob("*.py")))
    return digest([path.read_text("utf-8") for path in paths if not path.is_relative_to(home / "bundled")])
