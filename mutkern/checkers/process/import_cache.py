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
from mutkern.files import write_atomically
from mutkern.patching import patched

_getblock, _read = inspect.getblock, SourceFileLoader.get_data


@contextlib.contextmanager
def cached_imports() -> Iterator[None]:
    folder, usual_folder = bytecode_folder(), sys.pycache_prefix

    def read(loader: SourceFileLoader, path: str) -> bytes:
        """Looks for bytecode in its usual place too, since a large package takes long to compile."""
        if str(path).startswith(folder) and not Path(path).exists():
            with patched(sys, pycache_prefix=usual_folder):
                path = cache_from_source(loader.path)
        return _read(loader, path)

    with (
        patched(sys, pycache_prefix=folder, dont_write_bytecode=False),
        patched(SourceFileLoader, get_code=_code_despite_damage, get_data=read),
        patched(inspect, getblock=_remembered_block),
    ):
        yield


def bytecode_folder() -> str:
    return str(cache.place("tools", "bytecode"))


def _code_despite_damage(loader: SourceFileLoader, name: str) -> types.CodeType | None:
    try:
        return SourceLoader.get_code(loader, name)
    except (EOFError, ValueError, TypeError):  # from reading its bytecode
        write_atomically(Path(cache_from_source(loader.path)), b"")  # which Python takes to be out of date
        return SourceLoader.get_code(loader, name)


def _remembered_block(lines: list[str]) -> list[str]:
    """`triton.jit` tokenises each kernel to find its end. A large library has hundreds."""
    text = "\0".join((sys.version, *lines)).encode(errors="surrogatepass")
    return lines[: cache.remember("blocks", hashlib.sha256(text).hexdigest(), lambda: len(_getblock(lines)))]
