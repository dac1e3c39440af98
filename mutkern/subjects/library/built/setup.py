"""Decides whether a library must be run as nvcc builds it, and builds it."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from mutkern.audit.checker import Checker
from mutkern.checkers.command import CommandChecker
from mutkern.checkers.process.project import is_test_name
from mutkern.corpus.program import Program
from mutkern.device import Target
from mutkern.device.native import on_gpu, stand_in
from mutkern.device.native.simulated_memory import lacks
from mutkern.errors import IncompleteError
from mutkern.mutate.mutants import Mutant
from mutkern.nvcc import launch_code
from mutkern.nvcc.build import Build, Toolchain, build
from mutkern.nvcc.project_copy import CPP_SUFFIXES, files_of
from mutkern.report.privacy import shown

_BUILDER = re.compile(r"(^|[\s/;&'\"])(nvcc|make|cmake|ninja)(\s|$)")
_NOT_CODE = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.S)
_TORCH_HEADER = re.compile(r"#\s*include\s*[<\"](torch|ATen|c10)/")
_BUILD_FILES = ("Makefile", "makefile", "CMakeLists.txt", "setup.py")


def builds_itself(checker: Checker, program: Program) -> bool:
    """Whether the checker is a command that compiles the mutated C++ files, as `nvcc -run` does."""
    has_cpp = any(not name.endswith(".py") for name, _ in program.sources)
    return has_cpp and isinstance(checker, CommandChecker) and bool(_BUILDER.search(checker.label))


def built(
    program: Program,
    mutants: Sequence[Mutant],
    command: str | None,
    target: Target,
    left_out: Collection[Path],
) -> tuple[Build, list[Path]]:
    """Also returns the project's files from which its binaries, and so perhaps its tests, are made."""
    root, is_simulated = Path.cwd(), target.device == "cpu"
    if is_simulated:
        _require_simulated(program, [path for path in files_of(root, left_out) if _is_compiled(path)])
    wrapped = stand_in.WRAPPED if is_simulated else on_gpu.WRAPPED
    numbers = launch_code.numbered(mutants)

    def is_read_later(path: Path) -> bool:
        return path.suffix == ".py" and any(map(is_test_name, path.relative_to(root).parts))

    toolchain = Toolchain(target.arch, is_simulated, wrapped)
    edited = launch_code.switched_files(mutants, numbers)
    made, files = build(root, command, toolchain, edited, program.library, is_read_later, left_out)
    return replace(made, launch_mutants=numbers), [*filter(_is_compiled, files)]


def _is_compiled(path: Path) -> bool:
    return (path.suffix in (*CPP_SUFFIXES, ".cmake") or path.name in _BUILD_FILES) and path.is_file()


def _require_simulated(program: Program, files: Sequence[Path]) -> None:
    """Refuses before the build, which may be long, what is sure to fail after it."""
    for path, text in _near(program, files):
        if _TORCH_HEADER.search(text) or (path.name == "setup.py" and "CUDAExtension" in text):
            raise IncompleteError(f"{shown(path)}: a torch extension that is built with --build needs a GPU")
        for name in re.findall(r"\b(\w+)\s*\(", _NOT_CODE.sub(" ", text)):
            if stand_in.is_lacking(name):
                raise IncompleteError(f"{shown(path)}: {lacks(name)}")


def _near(program: Program, files: Sequence[Path]) -> Iterator[tuple[Path, str]]:
    """The mutated files, and those that include one or its header. Others may be of other programs."""
    library = {path: text for path, text in program.library.items() if path.suffix != ".py"}
    yield from library.items()
    stems = "|".join(re.escape(path.stem) for path in library) or "$^"
    for path in files:
        text = path.read_text("latin-1")
        if path == Path.cwd() / "setup.py" or re.search(
            rf"#\s*include\s*[<\"](.*/)?({stems})\.\w+[>\"]", text
        ):
            yield path, text
