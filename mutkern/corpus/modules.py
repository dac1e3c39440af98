"""Executes users' Python files so that one leaves nothing behind for the next."""

import contextlib
import functools
import linecache
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType


def compile_as(text: str, filename: str) -> CodeType:
    """Compiles source text, so that Triton and tracebacks find that text under `filename`."""
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    return _compile(text, filename)


@functools.lru_cache(maxsize=32)  # every run executes the checker anew
def _compile(text: str, filename: str) -> CodeType:
    return compile(text, filename, "exec", dont_inherit=True)


def execute(text: str, filename: str, name: str) -> ModuleType:
    """Runs source text as a new module."""
    module = ModuleType(name)
    module.__file__ = filename
    sys.modules[name] = module  # dataclasses and inspect look a module up by name
    exec(compile_as(text, filename), module.__dict__)
    return module


@contextlib.contextmanager
def local_imports(folder: Path) -> Iterator[None]:
    """Makes `folder` importable. Afterwards, unloads the modules from it and from folders added meanwhile."""
    path, known, writes_no_bytecode = sys.path[:], set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        roots = {folder, *(Path(entry).absolute() for entry in sys.path if entry not in path)}
        sys.path[:], sys.dont_write_bytecode = path, writes_no_bytecode
        new = set(sys.modules) - known
        local = {name for name in new if "." not in name and _found_in(sys.modules[name], roots)}
        for name in new:
            if name.partition(".")[0] in local:
                del sys.modules[name]


def _found_in(module: ModuleType, roots: set[Path]) -> bool:
    attributes = getattr(module, "__dict__", {})
    places = [*attributes.get("__path__", ())] or [attributes.get("__file__") or ""]
    # A compiled extension cannot be loaded twice.
    sources = (Path(place) for place in places if place and not place.endswith(".so"))
    return any(path.absolute().parent in roots for path in sources)
