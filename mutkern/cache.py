"""The cache on disk, which all workers and runs share.

An entry is found by a hash of everything that it depends on. It has a checksum, so damage is noticed.
"""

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

# All entries are in this subfolder, so clearing the cache cannot delete other files in the user's folder.
_LAYOUT = "mutkern-1"
_CHECKSUMS = "checksums"
SCRATCH = "scratch"
# Each run holds this lock in shared mode. Nothing is removed from the cache while a run holds it.
RUNS = "runs"


def root() -> Path:
    """Returns the folder of the cache. The environment variable MUTKERN_CACHE can move it."""
    if moved := os.environ.get("MUTKERN_CACHE"):
        return Path(moved).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mutkern"


def place(*names: str) -> Path:
    """Returns a path inside the cache, without creating it."""
    return root().joinpath(_LAYOUT, *names)


def digest(*parts: object) -> str:
    """Returns a hash of JSON-like values. It is the same on every machine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def get(kind: str, key: str) -> bytes | None:
    """Returns a cached entry, or None if it is missing or fails zlib's checksum."""
    try:
        return zlib.decompress(place(kind, key[:2], key[2:]).read_bytes())
    except (OSError, zlib.error):
        return None


def put(kind: str, key: str, data: bytes) -> None:
    write_atomically(place(kind, key[:2], key[2:]), zlib.compress(data, 1))


def remember(kind: str, key: str, build: Callable[[], Any]) -> Any:
    """Caches the result of `build` as JSON. The result is always decoded, so tuples come back as lists."""
    if (data := get(kind, key)) is None:
        put(kind, key, data := json.dumps(build()).encode())
    return json.loads(data)


def share(kind: str, keys: Sequence[str], build: Callable[[int], bytes]) -> list[bytes]:
    """Returns an entry for each key, and calls `build` with the index of each one that is missing.

    Workers that need the same entries divide the work. Each first builds those that no other worker has
    locked, and then waits for the rest.
    """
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
    """Protects a folder in which another package, such as Numba, keeps a cache without checksums.

    The folder is deleted first if its files have changed since the last use.
    """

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
    """Holds a lock between processes. Without `wait`, it yields False if another process holds the lock."""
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
    """Yields a temporary folder. If the run is killed, the next trimming of the cache deletes the folder."""
    with lock(RUNS, shared=True):
        require_writable(place(SCRATCH))
        with tempfile.TemporaryDirectory(dir=place(SCRATCH), ignore_cleanup_errors=True) as folder:
            yield Path(folder)


@functools.cache
def code_version(*packages: str) -> str:
    """Returns a hash of these packages of mutkern. In a cache key, it keeps out the results of other code."""
    home = Path(__file__).parent
    paths = (path for name in packages for path in sorted((home / name).rglob("*.py")))
    return digest([path.read_text("utf-8") for path in paths if not path.is_relative_to(home / "bundled")])
