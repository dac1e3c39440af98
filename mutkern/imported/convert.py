"""Writes imported problems into the cache as an ordinary corpus, so that every command works on them."""

import ast
import dataclasses
import importlib
import json
import os
from pathlib import Path
from typing import Any

from mutkern import cache
from mutkern.corpus.loader import PROBLEM_FILE, find_corpus
from mutkern.corpus.problem import Problem
from mutkern.corpus.program import Program
from mutkern.errors import MutkernError
from mutkern.files import write_atomically
from mutkern.imported import flashinfer, kernelbench
from mutkern.imported.declaration import Declaration, identifier, make_problem
from mutkern.imported.settings import Imported

_HEAD, _LOAD = "from mutkern.imported.convert import", "kernel = load_solution(__file__, "


def as_corpus(corpus: str | os.PathLike[str] | Imported) -> tuple[Path, list[str]]:
    """Returns the folder of a corpus, and the assumptions that were made if it had to be converted."""
    settings = corpus if isinstance(corpus, Imported) else Imported(corpus)
    path = Path(settings.path)
    if (path / "definitions").is_dir():
        declared, notes = flashinfer.read(settings)
    elif kernelbench.is_kernelbench(settings):
        declared, notes = kernelbench.read(settings)
    elif settings != Imported(settings.path):
        raise MutkernError(
            f"{path}: solutions, sizes and ranges are for KernelBench and FlashInfer-Bench files. "
            f"This corpus declares its own in {PROBLEM_FILE}"
        )
    else:
        return find_corpus(settings.path), []
    files = {name: text for problem in declared for name, text in _files(problem).items()}
    root = cache.place("imported", cache.digest(files)[:16]).resolve() / path.resolve().stem
    for name, text in files.items():
        if not (root / name).is_file() or (root / name).read_bytes() != text.encode():
            write_atomically(root / name, text.encode())
    return root, notes + [f"{problem.name}: {line}" for problem in declared for line in problem.assumptions]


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
