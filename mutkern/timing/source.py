"""Finds a timer's file, and the functions that it defines. This does not import torch."""

import symtable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mutkern.errors import MutkernError
from mutkern.scripts import read_script

Function = Literal["measure", "compare"]
SIGNATURES: dict[Function, str] = {
    "compare": "compare(candidate, baseline, *inputs)",
    "measure": "measure(kernel, *inputs)",
}
_PRESETS = Path(__file__).resolve().with_name("presets")


def presets() -> dict[str, Path]:
    """The files have a suffix, so that none of them hides the package that it imports."""
    return {path.stem.removesuffix("_timer"): path for path in sorted(_PRESETS.glob("*_timer.py"))}


@dataclass(frozen=True)
class TimerSource:
    """One function of a timer's file. It holds the text, so that an edit cannot mix two timers' results."""

    given: str  # as the user named it
    path: Path
    text: str
    function: Function

    @property
    def is_preset(self) -> bool:
        return self.path.parent == _PRESETS

    @property
    def stem(self) -> str:
        return self.path.stem.removesuffix("_timer") if self.is_preset else Path(self.given).stem


def read_timer(given: str) -> list[TimerSource]:
    """Reads a file, or a preset if it is given the bare name of one. A file may define both functions."""
    path, text = read_script(Path(given), presets(), "timer")
    symbols = symtable.symtable(text, str(path), "exec").get_symbols()
    defined = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    if not defined & SIGNATURES.keys():
        raise MutkernError(f"{given}: a timer must define {' or '.join(reversed(SIGNATURES.values()))}")
    return [TimerSource(given, path.resolve(), text, name) for name in SIGNATURES if name in defined]
