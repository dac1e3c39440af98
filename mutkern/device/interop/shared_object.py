"""Loads an extension's shared object, and reads its symbols."""

import bisect
import ctypes
import functools
import importlib.util
import itertools
import re
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mutkern import cache
from mutkern.errors import MachineError

_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_size_t))
_SETTER = "mutkern_set_callback"
_SYMBOL = re.compile(r"^([0-9a-f]{16}) ([0-9a-f]{16}) (\w) (.*)$", re.M)
_UNDEFINED = re.compile(r"^ +U ([^@\n]*)", re.M)
_copies = itertools.count()


@dataclass(frozen=True)
class Symbol:
    offset: int
    size: int
    name: str  # demangled
    is_writable: bool


class Symbols:
    """The symbol table of a shared object."""

    def __init__(self, path: Path) -> None:
        try:
            table = subprocess.run(["nm", "-CSn", path], capture_output=True, text=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError) as error:
            raise MachineError(f"nm, which is part of binutils, cannot read the extension: {error}") from None
        self.defined = [
            Symbol(int(offset, 16), int(size, 16), name, kind in "bBdDuV")
            for offset, size, kind, name in _SYMBOL.findall(table)
        ]
        self.undefined: list[str] = _UNDEFINED.findall(table)
        self.variables = [symbol for symbol in self.defined if symbol.is_writable]
        self.setter = next(symbol for symbol in self.defined if symbol.name == _SETTER)

    def at(self, offset: int) -> Symbol | None:
        symbol = self.defined[bisect.bisect(self.defined, offset, key=lambda symbol: symbol.offset) - 1]
        return symbol if 0 <= offset - symbol.offset < symbol.size else None


symbols_of = functools.cache(Symbols)


class SharedObject:
    """A loaded shared object. A private one has its own copy of the C++ code's static variables."""

    def __init__(self, path: Path, is_private: bool) -> None:
        self.symbols, self.path = symbols_of(path), path
        self._name = path.stem
        self._callback: Any = None
        if is_private:
            self._name = f"copy{next(_copies)}.{path.stem}"  # pybind11 keeps a module by its full name
            with cache.scratch() as folder:
                self.path = Path(shutil.copy(path, folder))
                self._open()
        else:
            self._open()

    def _open(self) -> None:
        try:
            self._setter = getattr(ctypes.CDLL(str(self.path)), _SETTER)
        except OSError as error:
            cause = _readable(str(error), self.path)
            # torch's own build would also lack a function that the source declares and does not define.
            kind = ImportError if re.match(r"undefined symbol: \w+\(", cause) else MachineError
            raise kind(f"the extension cannot be loaded: {cause}") from None
        self.base = int(ctypes.cast(self._setter, ctypes.c_void_p).value or 0) - self.symbols.setter.offset

    def set_callback(self, callback: Callable[[bytes, Any], int]) -> None:
        self._callback = _CALLBACK(callback)
        self._setter(self._callback)

    def import_module(self) -> Any:
        spec = importlib.util.spec_from_file_location(self._name, self.path)
        assert spec is not None and spec.loader is not None
        if not any(symbol.name.startswith("PyInit_") for symbol in self.symbols.defined):
            raise ImportError("the extension defines no module. Give it `functions=` or PYBIND11_MODULE")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


def _readable(message: str, path: Path) -> str:
    """The loader's message, without the cache's path and with a C++ name as it is written."""
    message = message.removeprefix(f"{path}: ")
    if not shutil.which("c++filt"):
        return message
    return subprocess.run(["c++filt"], input=message, capture_output=True, text=True).stdout.strip()
