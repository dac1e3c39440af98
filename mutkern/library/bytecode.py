"""Keeps Python's bytecode in mutkern's cache, and so out of the user's folders."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Iterator
from importlib.abc import SourceLoader
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source
from pathlib import Path

from mutkern import cache
from mutkern.patching import patched


@contextlib.contextmanager
def bytecode_in_cache() -> Iterator[None]:
    with (
        patched(sys, pycache_prefix=bytecode_folder(), dont_write_bytecode=False),
        patched(SourceFileLoader, get_code=_code_despite_damage),
    ):
        yield


def bytecode_folder() -> str:
    return str(cache.place("tools", "bytecode"))


def _code_despite_damage(loader: SourceFileLoader, name: str) -> types.CodeType | None:
    try:
        return SourceLoader.get_code(loader, name)
    except (EOFError, ValueError, TypeError):  # from reading its bytecode
        Path(cache_from_source(loader.path)).unlink(missing_ok=True)
        return SourceLoader.get_code(loader, name)
