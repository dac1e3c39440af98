"""Keeps the cache within its size limit. Nothing is removed while a run may be reading it."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mutkern import cache
from mutkern.errors import MutkernError
from mutkern.files import require_writable

_DEFAULT_LIMIT = "10G"
# Measuring a large cache is slow, so it is done so seldom that it takes at most this share of the time.
_SHARE_OF_TIME = 0.01


class _Entry(NamedTuple):
    used: float
    bytes: int
    path: str


def limit() -> int:
    """Returns the size limit in bytes, which the environment variable MUTKERN_CACHE_LIMIT can set."""
    text = os.environ.get("MUTKERN_CACHE_LIMIT") or _DEFAULT_LIMIT
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)(?:I?B)?", text.strip().upper())):
        raise MutkernError(f"MUTKERN_CACHE_LIMIT must be a size such as 500M or 10G, not {text!r}")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """Marks the cache as being in use. The last run that ends removes the least recently used entries."""
    most = limit()
    require_writable(cache.root())
    try:
        with cache.lock(cache.RUNS, shared=True):
            yield
    finally:
        with contextlib.suppress(OSError, MutkernError), cache.lock(cache.RUNS, wait=False) as is_alone:
            if is_alone:
                _trim_if_due(most)


def size() -> int:
    return sum(entry.bytes for entry in _entries())


def clear() -> None:
    with cache.lock(cache.RUNS, wait=False) as is_alone:
        if not is_alone:
            raise MutkernError(
                f"{cache.root()}: another run is using this cache. Wait until it ends, then try again"
            )
        for kind in _kinds():
            _remove(kind)


def _trim_if_due(most: int) -> None:
    shutil.rmtree(cache.place(cache.SCRATCH), ignore_errors=True)
    due, started = cache.place("locks", f"due-{most}"), time.time()
    if due.exists() and due.stat().st_mtime > started:
        return
    entries = sorted(_entries())
    excess = sum(entry.bytes for entry in entries) - most
    for entry in entries:
        if excess <= 0:
            break
        _remove(entry.path)
        excess -= entry.bytes
    seconds = time.time() - started
    due.touch()
    os.utime(due, (started, started + seconds / _SHARE_OF_TIME * (seconds > 0.1)))


def _kinds() -> list[str]:
    return [str(path) for path in cache.place().glob("*") if path.is_dir() and path.name != "locks"]


def _entries() -> Iterator[_Entry]:
    """Yields what can be removed separately: each file that `cache.put` wrote, and each whole folder."""
    for kind in _kinds():
        for item in list(os.scandir(kind)):
            is_key_prefix = len(item.name) == 2 and item.is_dir()
            for path in [inner.path for inner in os.scandir(item)] if is_key_prefix else [item.path]:
                files = [f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names]
                with contextlib.suppress(FileNotFoundError):
                    stats = [os.lstat(file) for file in files or [path]]
                    used = max(max(stat.st_atime, stat.st_mtime) for stat in stats)
                    yield _Entry(used, sum(max(stat.st_size, 512 * stat.st_blocks) for stat in stats), path)


def _remove(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True) if Path(path).is_dir() else Path(path).unlink(missing_ok=True)
