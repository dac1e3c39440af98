"""Writes imported problems into the cache as an ordinary corpus, so that every command works on them."""

import ast
import dataclasses
import importlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mutkern import cache
from mutkern.corpus.loader import BENCHMARK, PROBLEM_FILE, find_corpus
from mutkern.corpus.problem import Problem
from mutkern.corpus.program import Program
from mutkern.errors import MutkernError
from mutkern.files import write_atomically
from mutkern.imported import flashinfer, kernelbench
from mutkern.imported.declaration import Declaration, identifier, make_problem
from mutkern.imported.settings import Imported
from mutkern.report.schema import Unaudited

_HEAD, _LOAD = "from mutkern.imported.convert import", "kernel = load_solution(__file__, "


@dataclasses.dataclass(frozen=True)
class Converted:
    """A corpus as a folder of problems, with what the user gave and what was assumed to convert that."""

    root: Path
    settings: Imported
    assumptions: Sequence[str] = ()
    unaudited: Sequence[Unaudited] = ()


def as_settings(corpus: str | os.PathLike[str] | Imported) -> Imported:
    return corpus if isinstance(corpus, Imported) else Imported(corpus)


def is_kernelbench(settings: Imported) -> bool:
    return not (Path(settings.path) / "definitions").is_dir() and kernelbench.is_kernelbench(settings)


def as_corpus(corpus: str | os.PathLike[str] | Imported | Converted) -> Converted:
    """Converts a corpus if need be. KernelBench files must have been, by `verification.screening`."""
    if isinstance(corpus, Converted):
        return corpus
    settings = as_settings(corpus)
    if ((path := Path(settings.path)) / "definitions").is_dir():
        return write_corpus(settings, *flashinfer.read(settings))
    if kernelbench.is_kernelbench(settings):
        raise MutkernError(f"{path}: KernelBench files cannot be used here")
    if settings != Imported(settings.path):
        raise MutkernError(
            f"{path}: solutions, sizes and ranges are for KernelBench and FlashInfer-Bench files. "
            f"This corpus declares its own in {PROBLEM_FILE}"
        )
    return Converted(find_corpus(settings.path), settings)


def write_corpus(settings: Imported, declared: list[Declaration], notes: Sequence[str] = ()) -> Converted:
    files = {name: text for problem in declared for name, text in _files(problem).items()}
    root = cache.place("imported", cache.digest(files)[:16]).resolve() / Path(settings.path).resolve().stem
    for name, text in files.items():
        if not (root / name).is_file() or (root / name).read_bytes() != text.encode():
            write_atomically(root / name, text.encode())
    lines = (f"{problem.name}: {line}" for problem in declared for line in problem.assumptions)
    return Converted(root, settings, [*notes, *lines])


def _files(declared: Declaration) -> dict[str, str]:
    """The files of one converted problem, by their paths in the corpus."""
    home, files, implementations = f"_{declared.name}", {}, []
    for name, (details, sources) in declared.solutions.items():
        launch = f"run_{identifier(name)}.py"
        arguments = json.dumps([declared.format, declared.origin, details])
        # No rule edits a string, unless it has a CUDA keyword such as __global__. So those are escaped.
        arguments = arguments.replace("__", "\\u005f_")
        files[f"{home}/{launch}"] = f"{_HEAD} load_solution\n\n{_LOAD}{arguments!r})\n"
        files |= sources
        implementations.append([launch, *(f"../{file}" for file in sources)])
    data = json.dumps([dataclasses.asdict(declared) | {"solutions": {}}, implementations])
    version = cache.code_version("imported")
    declaration = f"# {version}\n{_HEAD} declare\n\nproblem = declare({data!r})\n"
    declaration += f"{BENCHMARK} = {declared.benchmark!r}\n" * bool(declared.benchmark)
    return files | {f"{home}/{PROBLEM_FILE}": declaration}


def _runtime(format: str) -> Any:
    return importlib.import_module(f"mutkern.imported.{format}_runtime")


def declare(data: str) -> Problem:
    """Builds the `Problem` of a converted problem. Its generated problem.py calls this."""
    fields, implementations = json.loads(data)
    declared = Declaration(**fields)
    return make_problem(declared, _runtime(declared.format).Reference(declared.origin), implementations)


def load_solution(launch_file: str, data: str) -> Any:
    """Loads the kernel of a converted solution. Its generated launch code calls this."""
    format, origin, details = json.loads(data)
    return _runtime(format).load_solution(Path(launch_file).parents[1], origin, details)


def write_for_harness(program: Program, folder: Path) -> tuple[Program, dict[str, Path]] | None:
    """Writes an imported variant to a folder in the format of its benchmark.

    Returns the written program and the paths of its solution and problem, or None if it was not imported.
    """
    (_, launch), *sources = program.sources
    if not launch.startswith(_HEAD):
        return None
    *_, data = (n.value for n in ast.walk(ast.parse(launch)) if isinstance(n, ast.Constant))
    format, origin, details = json.loads(str(data))
    texts = {name.removeprefix("../"): text for name, text in sources}
    (solution, solution_text), (problem, problem_text) = _runtime(format).as_files(origin, details, texts)
    write_atomically(folder / "solution" / solution, solution_text.encode())
    write_atomically(folder / "problem" / problem, problem_text.encode())
    written = Program(folder / "solution", ((solution, solution_text),), is_external=True)
    return written, {"solution": written.path, "problem": folder / "problem" / problem}
