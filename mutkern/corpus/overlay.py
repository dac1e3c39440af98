"""Makes Python see other text in some files, without writing to them."""

import builtins
import contextlib
import io
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from mutkern.corpus.modules import compile_as
from mutkern.patching import patched


@contextlib.contextmanager
def overlaid(
    texts: Mapping[Path, str], on_read: Callable[[Path], None] = lambda path: None
) -> Iterator[None]:
    """Makes imports and open() read `texts` instead of the files at these resolved paths.

    open() is how libraries read their CUDA files. `on_read` is called with each such path that is read.
    """
    names, get_code, open_file = {path.name for path in texts}, SourceFileLoader.get_code, io.open

    def find(file: object) -> str | None:
        if isinstance(file, str | os.PathLike) and (path := Path(os.fsdecode(file))).name in names:
            if (text := texts.get(path.resolve())) is not None:
                on_read(path.resolve())
            return text
        return None

    def get_overlaid_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        text = find(loader.path)
        return get_code(loader, name) if text is None else compile_as(text, loader.path)

    def open_overlaid(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if set(mode) & set("wax+") or (text := find(file)) is None:
            return open_file(file, mode, *args, **kwargs)
        return io.BytesIO(text.encode()) if "b" in mode else io.StringIO(text)

    importer = patched(SourceFileLoader, get_code=get_overlaid_code)
    with importer, patched(builtins, open=open_overlaid), patched(io, open=open_overlaid):
        yield


def home_of(file: Path) -> Path:
    """Returns the top-level package that holds a file, or else the file's folder."""
    packages = [folder for folder in file.parents if (folder / "__init__.py").is_file()]
    home = next((folder for folder in file.parents[:3] if folder in packages), file.parent)
    while home.parent in packages:
        home = home.parent
    return home


def modules_in(home: Path) -> list[Path]:
    """Returns the Python files of a package with its subpackages, or of a plain folder."""
    return sorted(home.rglob("*.py") if (home / "__init__.py").is_file() else home.glob("*.py"))


class PrivateLibrary:
    """One variant's copy of the modules of a library. A process can hold several, and uses one at a time."""

    def __init__(self, texts: Mapping[Path, str]) -> None:
        self._texts = texts
        self._homes = {home_of(path) for path in texts}
        plain = [home for home in self._homes if not (home / "__init__.py").is_file()]
        # A folder without __init__.py is a namespace package, so any folder above may be the top package.
        self._packages = {folder for home in self._homes for folder in (home, *home.parents)}
        self._names = {folder.name for folder in self._packages} | {
            p.stem for h in plain for p in modules_in(h)
        }
        self._modules: dict[str, ModuleType] = {}

    @contextlib.contextmanager
    def importable(self) -> Iterator[None]:
        """Puts these modules into `sys.modules`, in the place of any other copy of the library."""
        others = self._take_modules()
        sys.modules.update(self._modules)
        try:
            with overlaid(self._texts), patched(sys, dont_write_bytecode=True):
                yield
        finally:
            self._modules = self._take_modules()
            sys.modules.update(others)

    def _take_modules(self) -> dict[str, ModuleType]:
        tops = {name for name in self._names if name in sys.modules and self._is_ours(sys.modules[name])}
        if not tops:  # this runs around every call, and there are thousands of modules
            return {}
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}

    def _is_ours(self, module: ModuleType) -> bool:
        if (folders := vars(module).get("__path__")) is not None:
            return any(Path(folder).resolve() in self._packages for folder in folders)
        file = vars(module).get("__file__")
        return bool(file) and Path(str(file)).parent.resolve() in self._homes
