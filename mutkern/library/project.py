"""The files that are mutated, and the library that they are part of."""

from __future__ import annotations

import ast
import fnmatch
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mutkern.corpus.overlay import home_of
from mutkern.corpus.program import Program
from mutkern.errors import MutkernError, describe
from mutkern.files import read_text
from mutkern.mutate import cuda_parts
from mutkern.mutate.embedded import embedded_cuda
from mutkern.mutate.mutants import Mutant, mutate
from mutkern.mutate.python import PythonSource
from mutkern.mutate.rule import Context, Rule

_SUFFIXES = (".py", ".cu", ".cuh", ".h", ".hpp", ".inl")
_TEST_NAMES = ("test_*", "*_test.py", "conftest.py", "test", "tests", "testing", "*testing.py")
# What most kernel libraries allow themselves.
_POLICY = Context(frozenset(("float32", "approximate")), {})


@dataclass(frozen=True)
class Project:
    program: Program  # every mutated file, unchanged

    @classmethod
    def read(cls, files: Sequence[str]) -> Project:
        paths = list(dict.fromkeys(Path(file).resolve() for file in files))
        for file, path in zip(files, paths, strict=False):
            if path.is_dir() or (path.exists() and path.suffix not in _SUFFIXES):
                raise MutkernError(f"{file}: --mutate takes a file that ends in {', '.join(_SUFFIXES)}")
            if _is_test_name(path.name):
                raise MutkernError(f"{file}: it holds tests. Move the kernels to a file of their own")
        root = Path.cwd()
        if not all(path.is_relative_to(root) for path in paths):  # an installed package, say
            root = Path(os.path.commonpath([home_of(path).parent for path in paths]))
        sources = tuple((path.relative_to(root).as_posix(), read_text(path)) for path in paths)
        for name, text in sources:
            if name.endswith(".py"):
                _parse(text, str(root / name))
        return cls(Program(root, sources, is_external=True))

    @property
    def root(self) -> Path:
        return self.program.folder

    @functools.cached_property
    def names(self) -> dict[Path, str]:
        return {self.root / name: name for name, _ in self.program.sources}

    def mutants(self, rules: Sequence[Rule]) -> list[Mutant]:
        """Each file by itself, so that an id does not depend on what else is mutated."""
        mutants = []
        for name, text in self.program.sources:
            own = mutate(Path(name).stem, Program(self.root, ((name, text),)), _POLICY, rules)
            tuning = _lines_of_autotune(text) if name.endswith(".py") else set()
            mutants += [mutant for mutant in own if mutant.line not in tuning]
        return mutants

    def with_mutant(self, mutant: Mutant) -> Program:
        own = mutant.program
        return self.program.edited(*own.sources[0], own.may_race)

    @functools.cached_property
    def kernels(self) -> list[tuple[str, int, str]]:
        """The file, line and name of each Triton function and CUDA kernel."""
        found = []
        for file, text in self.program.sources:
            parts = [(0, text)]
            if file.endswith(".py"):
                found += [(file, f.lineno, f.name) for f in ast.walk(_parse(text)) if is_jit(f)]  # type: ignore[attr-defined]
                parts = [(s.before.count("\n"), s.code) for s in embedded_cuda(PythonSource(text))]
            for start, code in parts:
                found += [(file, start + line, name) for name, line in cuda_parts.kernels(code).items()]
        return sorted(found)

    def holds(self, file: Path) -> bool:
        """Whether code in this file is the library's, rather than a test's or another package's."""
        return file in self.names or any(
            file.is_relative_to(home)
            and (is_package or file.parent == home)
            and not any(map(_is_test_name, file.relative_to(home).parts))
            for home, is_package in self._homes.items()
        )

    @functools.cached_property
    def _homes(self) -> dict[Path, bool]:
        homes = {home: (home / "__init__.py").is_file() for home in map(home_of, self.names)}
        # Files that lie loose among tests, or in the project's root, are as likely the tests' helpers.
        return {
            home: is_package
            for home, is_package in homes.items()
            if is_package or not (home == self.root or any(_is_test_name(f.name) for f in home.iterdir()))
        }


def _is_test_name(name: str) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in _TEST_NAMES)


@functools.lru_cache(maxsize=16)
def _parse(text: str, filename: str = "") -> ast.Module:
    try:
        return ast.parse(text, filename)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise MutkernError(describe(error, Path(filename))) from None


def is_jit(node: ast.AST) -> bool:
    return isinstance(node, ast.FunctionDef) and any(_names(d, "jit") for d in node.decorator_list)


def _names(decorator: ast.expr, ending: str) -> bool:
    return ast.unparse(decorator.func if isinstance(decorator, ast.Call) else decorator).endswith(ending)


def _span(node: ast.stmt | ast.expr) -> range:
    first = min(inner.lineno for inner in (node, *getattr(node, "decorator_list", ())))
    return range(first, (node.end_lineno or first) + 1)


def _lines_of_autotune(text: str) -> set[int]:
    """The choice is frozen, so an edit here could change nothing."""
    functions = (node for node in ast.walk(_parse(text)) if isinstance(node, ast.FunctionDef))
    return {n for f in functions for d in f.decorator_list if _names(d, "autotune") for n in _span(d)}


def place_of(mutant: Mutant) -> str | range | None:
    """What must run for the edit to matter: a device function, one of some lines, or None for any line."""
    if mutant.language == "cuda":
        return mutant.function or None
    tree = _parse(mutant.original.sources[0][1])
    around = [node for node in ast.walk(tree) if isinstance(node, ast.stmt) and mutant.line in _span(node)]
    if kernel := next(filter(is_jit, around), None):
        return kernel.name  # type: ignore[attr-defined, no-any-return]
    is_in_body = any(isinstance(f, ast.FunctionDef) and mutant.line >= f.body[0].lineno for f in around)
    return _span(around[-1]) if is_in_body else None
