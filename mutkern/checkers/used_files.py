"""Notices which of the user's files a checker imports or reads, since its verdicts depend on them."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mutkern import cache
from mutkern.files import is_installed

_watching: list[UsedFiles | None] = [None]
_SYSTEM_FOLDERS = ("/bin", "/dev", "/etc", "/lib", "/lib64", "/proc", "/run", "/sys", "/usr", "/var")


class UsedFiles:
    """Collects the Python files that are used, and the data that is only read. The checker is in `home`."""

    def __init__(self, home: Path) -> None:
        self._home = home.absolute()
        self._read: set[str] = set()
        self._written: set[str] = set()
        self._modules: set[str] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        _install_hook()
        known = set(sys.modules)
        try:
            with _current(self):
                yield
        finally:  # a module that came from bytecode was never opened
            modules = (getattr(sys.modules[name], "__dict__", {}) for name in sys.modules.keys() - known)
            self._modules |= {file for module in modules if isinstance(file := module.get("__file__"), str)}

    @property
    def paths(self) -> tuple[Path, ...]:
        found = (Path(name).absolute() for name in self._modules | self._read - self._written)
        return tuple(sorted({path.resolve() for path in found if self._counts(path)}))

    def _counts(self, path: Path) -> bool:
        is_code = path.suffix == ".py"
        if path.suffix == ".pyc" or is_installed(path) or not (is_code or self._is_data(path)):
            return False
        is_cached = path.is_relative_to(cache.place()) and not self._home.is_relative_to(cache.place())
        return not is_cached and path.is_file()

    def _is_data(self, path: Path) -> bool:
        """Away from `home`, leaves out what libraries read for themselves, such as their caches."""
        if path.is_relative_to(self._home):
            return True
        is_in_repository = path.is_relative_to(self._repository)
        foreign = map(Path, (*_SYSTEM_FOLDERS, sys.prefix, sys.base_prefix, tempfile.gettempdir()))
        for folder in filter(path.is_relative_to, foreign):
            if not (is_in_repository and self._repository.is_relative_to(folder)):
                return False
        own_folders = path.parent.relative_to(os.path.commonpath([path.parent, self._home])).parts
        return not any(name.startswith(".") or "cache" in name.lower() for name in own_folders)

    @functools.cached_property
    def _repository(self) -> Path:
        return next((p for p in (self._home, *self._home.parents) if (p / ".git").exists()), self._home)

    def note(self, file: Any, flags: int) -> None:
        if isinstance(file, str | bytes | os.PathLike):
            with contextlib.suppress(OSError):  # the working folder may be gone
                name = os.path.abspath(os.fsdecode(file))  # noqa: PTH100, since resolving is slow
                (self._written if flags & (os.O_WRONLY | os.O_RDWR) else self._read).add(name)


def unwatched() -> contextlib.AbstractContextManager[None]:
    """Ignores the files that mutkern itself reads during one of the checker's calls."""
    return _current(None)


@contextlib.contextmanager
def _current(files: UsedFiles | None) -> Iterator[None]:
    _watching.append(files)
    try:
        yield
    finally:
        _watching.pop()


@functools.cache
def _install_hook() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (files := _watching[-1]) is not None:
            files.note(arguments[0], arguments[2])

    sys.addaudithook(hook)
