"""Finds the problems of a corpus, and loads them."""

import ast
import os
from dataclasses import dataclass, replace
from pathlib import Path

from mutkern import cache
from mutkern.corpus.modules import execute, local_imports
from mutkern.corpus.overlay import home_of, modules_in
from mutkern.corpus.problem import Problem
from mutkern.corpus.program import Program
from mutkern.errors import MutkernError, describe
from mutkern.files import bundled, bundled_corpora, read_text

PROBLEM_FILE = "problem.py"
BENCHMARK = "_mutkern_benchmark"  # a variable of a generated problem.py


@dataclass(frozen=True)
class LoadedProblem:
    """A problem, with the source text of its implementations."""

    folder: Path
    problem: Problem
    originals: tuple[Program, ...]  # in the order of problem.implementations
    digest: str  # of problem.py, and of the local modules that it and the launch code import
    attached: tuple[Path, ...] = ()  # files of a library that are part of every implementation
    helpers: tuple[Path, ...] = ()  # the local modules that `digest` covers
    # The name of the KernelBench problem that it was made from, which several may share. Its originals have
    # been screened, and what goes wrong with one of them must not end the audit of the others.
    benchmark: str = ""

    @property
    def has_one_size(self) -> bool:
        """Whether it is a KernelBench problem of which only the values can vary."""
        return bool(self.benchmark) and all(dim.low == dim.high for dim in self.problem.dims.values())


def find_corpus(corpus: str | os.PathLike[str]) -> Path:
    """Returns the folder of a corpus, given its path or the name of a bundled one."""
    folder = Path(corpus)
    if str(corpus).isidentifier() and (bundled("corpora") / folder).is_dir() and not _problem_files(folder):
        folder = bundled("corpora") / folder
    if not folder.is_dir():
        names = ", ".join(bundled_corpora())
        cause = "a corpus is a folder, not a file" if folder.exists() else "no such folder"
        raise MutkernError(f"{corpus}: {cause}. The bundled corpora are: {names}")
    return folder.resolve()


def load_corpus(corpus: str | os.PathLike[str], attached: tuple[Path, ...] = ()) -> list[LoadedProblem]:
    """Loads the problem in a folder, or else all problems below it."""
    problems = [load_problem(path.parent, attached) for path in _problem_files(find_corpus(corpus))]
    if not problems:
        raise MutkernError(f"{corpus}: no {PROBLEM_FILE} in this folder or below it")
    folders: dict[str, Path] = {}
    for loaded in problems:
        if (first := folders.setdefault(loaded.problem.name, loaded.folder)) != loaded.folder:
            raise MutkernError(
                f"{loaded.folder / PROBLEM_FILE}: the name {loaded.problem.name} is taken by {first}"
            )
    return problems


def _problem_files(folder: Path) -> list[Path]:
    if (folder / PROBLEM_FILE).is_file():
        return [folder / PROBLEM_FILE]
    found = folder.rglob(PROBLEM_FILE) if folder.is_dir() else ()
    return sorted(p for p in found if not any(part.startswith(".") for part in p.relative_to(folder).parts))


def load_problem(folder: Path, attached: tuple[Path, ...] = ()) -> LoadedProblem:
    """Executes a problem.py and reads its files. The `attached` files are added to every implementation."""
    path = folder / PROBLEM_FILE
    text = read_text(path)
    try:
        with local_imports(folder):
            names = vars(execute(text, str(path), "mutkern_problem"))
    except (Exception, SystemExit) as error:
        raise MutkernError(describe(error, path)) from None
    if not isinstance(problem := names.get("problem"), Problem):
        raise MutkernError(f"{path}: it must define `problem = Problem(...)`")
    originals = tuple(_read_program(folder, each.files, attached) for each in problem.implementations)
    if benchmark := names.get(BENCHMARK, ""):
        originals = tuple(replace(original, is_solution=True) for original in originals)
    helpers = local_modules([path, *(original.path for original in originals)])
    homes = {home_of(file) for original in originals if original.is_external for file in original.library}
    helpers += [module for home in sorted(homes) for module in modules_in(home)]
    digest = cache.digest(text, [read_text(helper) for helper in helpers])
    return LoadedProblem(folder, problem, originals, digest, attached, tuple(helpers), benchmark)


def _read_program(folder: Path, names: tuple[str, ...], attached: tuple[Path, ...]) -> Program:
    listed = {(folder / name).resolve() for name in names}
    names += tuple(os.path.relpath(path, folder) for path in attached if path not in listed)
    sources = tuple((name, read_text(folder / name)) for name in names)
    return Program(folder, sources, bool(attached) or any(name.endswith(".py") for name in names[1:]))


def local_modules(files: list[Path], strict: bool = True) -> list[Path]:
    """Returns the files that these files import from their own folders, directly or indirectly.

    A file that cannot be parsed raises MutkernError if `strict` is set, and is otherwise skipped.
    """
    found = list(files)
    for file in found:
        try:
            tree = ast.parse(read_text(file), str(file))
        except (SyntaxError, ValueError, RecursionError, MemoryError, MutkernError) as error:
            if not strict:
                continue
            raise error if isinstance(error, MutkernError) else MutkernError(describe(error, file)) from None
        nodes = list(ast.walk(tree))
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
        for name in sorted({name.partition(".")[0] for name in names if name}):
            candidates = (file.parent / f"{name}.py", *sorted((file.parent / name).rglob("*.py")))
            found += [candidate for candidate in candidates if candidate.is_file() and candidate not in found]
    return found[len(files) :]
