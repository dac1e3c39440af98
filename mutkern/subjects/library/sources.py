"""Reads the files of a library that are to be mutated, and finds their kernels and mutants."""

import ast
import functools
import os
from collections.abc import Sequence
from pathlib import Path

from mutkern.checkers.process.project import is_test_function, is_test_name
from mutkern.corpus.overlay import home_of
from mutkern.corpus.problem import Precision
from mutkern.corpus.program import Program
from mutkern.errors import MutkernError, describe
from mutkern.files import read_text
from mutkern.mutate import cuda_parts
from mutkern.mutate.embedded import embedded_cuda, is_cuda
from mutkern.mutate.mutants import Mutant, mutate
from mutkern.mutate.python import PythonSource, is_jit
from mutkern.mutate.rule import HOST_CODE, Context, Rule
from mutkern.report.schema import UnreachedKernel

HOST_LANGUAGES = ("python", "cpp")  # an edit in these leaves the device code as it is
_SUFFIXES = (".py", ".cu", ".cuh", ".h", ".hpp", ".inl")


def read_sources(files: Sequence[str]) -> Program:
    paths = list(dict.fromkeys(Path(file).resolve() for file in files))
    for file, path in zip(files, paths, strict=False):
        if path.is_dir() or (path.exists() and path.suffix not in _SUFFIXES):
            raise MutkernError(f"{file}: --mutate takes a file that ends in {', '.join(_SUFFIXES)}")
        if is_test_name(path.name):
            raise MutkernError(f"{file}: it holds tests. Move the kernels to a file of their own")
    root = Path.cwd()
    if not all(path.is_relative_to(root) for path in paths):  # an installed package, say
        root = Path(os.path.commonpath([home_of(path).parent for path in paths]))
    sources = tuple((path.relative_to(root).as_posix(), read_text(path)) for path in paths)
    for name, text in sources:
        if name.endswith(".py"):
            _parse(text, str(root / name))
    return Program(root, sources, is_external=True)


def mutants_of(
    program: Program, rules: Sequence[Rule], precision: Precision | None, host_code: bool = False
) -> list[Mutant]:
    """Mutates each file by itself, so that an id does not depend on what else is mutated."""
    precision, mutants = precision or Precision(), []
    allowed = (precision.arithmetic, "approximate", *["tf32"] * precision.tf32, *[HOST_CODE] * host_code)
    policy = Context(frozenset(allowed), {})
    for name, text in program.sources:
        made = mutate(Path(name).stem, Program(program.folder, ((name, text),)), policy, rules)
        spared = _lines_of_autotune(text) | lines_of_tests(text) if name.endswith(".py") else set()
        mutants += [m for m in made if m.line not in spared or m.drops_tuning_reset or m.edits_tuning]
    return mutants


def has_cuda(program: Program) -> bool:
    return any(not name.endswith(".py") or is_cuda(text) for name, text in program.sources)


def kernels_of(program: Program) -> list[UnreachedKernel]:
    """Lists every Triton function and CUDA kernel, before any test has reached it."""
    found = []
    for file, text in program.sources:
        parts = [(0, text)]
        if file.endswith(".py"):
            found += [(file, f.lineno, f.name) for f in _functions(_parse(text)) if _is_triton(f)]
            parts = [(s.before.count("\n"), s.code) for s in embedded_cuda(PythonSource(text))]
        for start, code in parts:
            found += [(file, start + line, name) for name, line in cuda_parts.kernels(code).items()]
    return [UnreachedKernel(file=file, line=line, name=name) for file, line, name in sorted(found)]


def place_of(mutant: Mutant) -> str | range | None:
    """Says what must run for the edit to matter: a device function, one of some lines, or anything."""
    if mutant.language in ("cuda", "cpp"):
        return mutant.function or None
    tree = _parse(dict(mutant.original.sources)[mutant.file])
    functions = [function for function in _functions(tree) if mutant.line in _span(function)]
    if kernel := next(filter(_is_triton, functions), None):
        return kernel.name
    around = [node for node in ast.walk(tree) if isinstance(node, ast.stmt) and mutant.line in _span(node)]
    return _span(around[-1]) if any(mutant.line >= f.body[0].lineno for f in functions) else None


@functools.lru_cache(maxsize=16)
def _parse(text: str, filename: str = "") -> ast.Module:
    try:
        return ast.parse(text, filename)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise MutkernError(describe(error, Path(filename))) from None


def _functions(tree: ast.Module) -> list[ast.FunctionDef]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]


def _is_triton(function: ast.FunctionDef) -> bool:
    return any(map(is_jit, function.decorator_list))


def _span(node: ast.stmt | ast.expr) -> range:
    first = min(inner.lineno for inner in (node, *getattr(node, "decorator_list", ())))
    return range(first, (node.end_lineno or first) + 1)


def lines_of_tests(text: str) -> set[int]:
    """A file may hold its own tests. A test that fails on an edit of itself has detected nothing."""
    nodes = (node for node in _parse(text).body if isinstance(node, ast.FunctionDef | ast.ClassDef))
    tests = (
        n
        for n in nodes
        if is_test_function(f"{n.name}.") or "fixture" in "".join(map(ast.unparse, n.decorator_list))
    )
    return {line for node in tests for line in _span(node)}


def _lines_of_autotune(text: str) -> set[int]:
    """The autotuner's choice is frozen, so few edits in these lines could change anything."""
    calls = (d for f in _functions(_parse(text)) for d in f.decorator_list if isinstance(d, ast.Call))
    return {line for call in calls if ast.unparse(call.func).endswith("autotune") for line in _span(call)}
