"""One candidate and the problem that it is to solve, in a form that can be sent to a worker."""

import ast
import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mutkern.corpus.loader import LoadedProblem
from mutkern.corpus.program import Program
from mutkern.device import Target
from mutkern.errors import MutkernError, describe
from mutkern.files import as_if_read, read_text
from mutkern.imported.settings import Imported

_DEVICE_SUFFIXES = (".cu", ".cuh", ".h", ".hpp", ".inl")
_INCLUDE = re.compile(r'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)


@dataclass(frozen=True)
class Benchmark:
    """A KernelBench problem."""

    name: str
    path: Path
    source: str
    settings: Imported


@dataclass(frozen=True)
class Rules:
    """What is asked of every candidate of a batch."""

    require_kernel: bool = False
    budget: int | None = None
    precision: str | None = None
    timeout: float = 300.0
    keeps_files: bool = True  # of a reproducer


@dataclass(frozen=True)
class Task:
    name: str  # as the user gave it
    program: Program
    problem: Path | Benchmark  # the folder of a declared problem
    rules: Rules
    target: Target

    @property
    def text(self) -> str:
        return self.program.sources[0][1]


def read_candidate(path: Path, text: str | None = None) -> Program:
    """Reads a candidate with the CUDA files that it names. With `text`, the file need not exist."""
    text = read_text(path) if text is None else as_if_read(text)
    try:
        tree = ast.parse(text, str(path))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise MutkernError(describe(error, path)) from None
    strings = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    names = [name for name in strings if isinstance(name, str) and name.endswith(_DEVICE_SUFFIXES)]
    sources, folder = {path.name: text}, path.absolute().parent
    for name in names:
        with contextlib.suppress(OSError):  # a long string is no name
            if name not in sources and (folder / name).is_file():
                sources[name] = read_text(folder / name)
                names += [
                    (Path(name).parent / header).as_posix() for header in _INCLUDE.findall(sources[name])
                ]
    return Program(folder, tuple(sources.items()), is_external=True)


def problem_of(program: Program, problems: Sequence[LoadedProblem]) -> LoadedProblem:
    """Finds the problem that a candidate solves: the only one, or one that its place or signature fits."""
    definitions = (n for n in ast.parse(program.sources[0][1]).body if isinstance(n, ast.FunctionDef))
    taken = next(([a.arg for a in n.args.args] for n in definitions if n.name == "kernel"), [])
    prefixed = [p for p in problems if re.match(rf"{re.escape(p.problem.name)}[._-]", program.name)]
    for found in (
        problems,
        [p for p in problems if p.folder == program.folder.resolve()],
        sorted(prefixed, key=lambda p: len(p.problem.name))[-1:],
        [p for p in problems if p.problem.name == program.folder.name],
        [p for p in problems if [*p.problem.inputs, *p.problem.arguments] == taken],
    ):
        if len(found) == 1:
            return found[0]
    raise MutkernError("which problem of the corpus does it solve? Name that with --problem")
