"""Where emitted checkers go: one file, or a folder for each problem and a file that picks among them."""

from collections.abc import Sequence
from pathlib import Path

from mutkern.checkers.function import FunctionChecker
from mutkern.corpus.loader import LoadedProblem
from mutkern.errors import MutkernError
from mutkern.files import require_writable, write_atomically
from mutkern.suite.emit import emit_harness

MARK = "Made by `mutkern suite`."
_FILE = "checker.py"
_DISPATCHER = f'''\
"""Hands each kernel of an audit to the checker in the folder of its problem. {MARK}"""

import runpy
from pathlib import Path


def check(kernel, problem):
    path = Path(__file__).parent / problem.name / "{_FILE}"
    return runpy.run_path(str(path))["check"](kernel)
'''


class Folder:
    """The folder of a suite. It raises at once if anything would stop the checkers from being written."""

    def __init__(
        self, out: Path, problems: Sequence[LoadedProblem], existing: FunctionChecker | None
    ) -> None:
        self._out, self._is_flat = out, len(problems) == 1
        require_writable(out)
        for loaded in problems:
            emit_harness(loaded)
        for path in {out / _FILE, *(out / self.name(loaded) for loaded in problems)}:
            is_extended = existing is not None and path.resolve() == existing.path
            if is_extended or (path.exists() and not (path.is_file() and MARK.encode() in path.read_bytes())):
                raise MutkernError(f"{path}: it would be overwritten. Move it, or choose another --out")

    def name(self, loaded: LoadedProblem) -> str:
        return _FILE if self._is_flat else f"{loaded.problem.name}/{_FILE}"

    def write(self, loaded: LoadedProblem, text: str) -> None:
        """Writes a problem's checker. Without `text` there is none, and so an older one is deleted."""
        (self._out / "suite.json").unlink(missing_ok=True)  # it describes the older ones
        if not text:
            (self._out / self.name(loaded)).unlink(missing_ok=True)
            return
        write_atomically(self._out / self.name(loaded), text.encode())
        if not self._is_flat:
            write_atomically(self._out / _FILE, _DISPATCHER.encode())
