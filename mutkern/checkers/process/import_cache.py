"""Every trial imports the library anew. What that computes goes to the cache, not the user's folders."""

import contextlib
import hashlib
import inspect
import sys
import types
from collections.abc import Iterator
from importlib.abc import SourceLoader
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source
from pathlib import Path

from mutkern import cache
from mutkern.patching import patched

_getblock = inspect.getblock


@contextlib.contextmanager
def cached_imports() -> Iterator[None]:
    with (
        patched(sys, pycache_prefix=bytecode_folder(), dont_write_bytecode=False),
        patched(SourceFileLoader, get_code=_code_despite_damage),
        patched(inspect, getblock=_remembered_block),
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


def _remembered_block(lines: list[str]) -> list[str]:
    """`triton.jit` tokenises each kernel to find its end. A large library has hundreds."""
    text = "\0".join((sys.version, *lines)).encode(errors="surrogatepass")
    return lines[: cache.remember("blocks", hashlib.sha256(text).hexdigest(), lambda: len(_getblock(lines)))]
