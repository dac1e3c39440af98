"""Reads candidates, and finds the problem of each. One that cannot be read is a row like any other."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mutkern import cache
from mutkern.corpus.loader import load_corpus, local_modules
from mutkern.corpus.program import Program
from mutkern.errors import MutkernError
from mutkern.files import PathLike, as_if_read, as_list, read_text
from mutkern.imported import kernelbench
from mutkern.imported.convert import as_corpus
from mutkern.imported.settings import Imported, require_known
from mutkern.model import CandidateVerdict, Obstacle
from mutkern.report.schema.verification import Verified
from mutkern.verification.task import Benchmark, problem_of, read_candidate

DEFINES_KERNEL = re.compile(r"^(def kernel\s*\(|kernel\s*[:=]|from \S+ import .*\bkernel\s*$)", re.MULTILINE)

# Gives a candidate's problem, and a hash of it.
Finder = Callable[[Program], tuple[Path | Benchmark, str]]


@dataclass(frozen=True)
class Entry:
    name: str
    program: Program | None = None
    problem: Path | Benchmark | None = None
    key: str = ""  # of all that its verdict depends on, but the options
    error: str = ""

    def rejected(self) -> Verified:
        """The result of an entry with an `error`."""
        obstacle = Obstacle.CANDIDATE if self.program is None else Obstacle.MACHINE
        return Verified(
            candidate=self.name, verdict=CandidateVerdict.UNKNOWN, obstacle=obstacle, detail=self.error
        )


def is_source_text(given: object) -> bool:
    return isinstance(given, str) and "\n" in given


def read_entries(
    candidates: PathLike | Iterable[PathLike],
    corpus: PathLike | Imported | None,
    reference: PathLike | Imported | None,
    problem: str | None = None,
) -> list[Entry]:
    given = corpus if reference is None else reference
    if given is None or (corpus is not None and reference is not None):
        raise MutkernError("name either a corpus with --corpus, or a KernelBench problem with --reference")
    settings = given if isinstance(given, Imported) else Imported(given)
    is_benchmark = reference is not None or kernelbench.is_kernelbench(settings)
    find = benchmark_finder(settings, problem) if is_benchmark else corpus_finder(given, problem)
    found = list(_expanded(as_list(candidates), kernelbench.SOLUTION if is_benchmark else DEFINES_KERNEL))
    if not found:
        raise MutkernError("name at least one candidate")
    return [read_entry(name, find, number) for number, name in enumerate(found, 1)]


def read_entry(given: str, find: Finder, number: int = 1) -> Entry:
    """`given` is a path or source text. `number` names the text."""
    name = f"<candidate {number}>" if is_source_text(given) else given
    program = None
    try:
        is_text = is_source_text(given)
        program = read_candidate(Path("candidate.py"), given) if is_text else read_with_helpers(Path(given))
        problem, digest = find(program)
    except MutkernError as error:
        return Entry(name, program, error=str(error))
    return Entry(name, program, problem, cache.digest(name, program.sources, digest))


def read_with_helpers(path: Path) -> Program:
    """Reads a candidate with the modules that it imports from its folder, and their CUDA files."""
    program = read_candidate(path)
    sources = dict(program.sources)
    for helper in local_modules([program.path], strict=False):
        with contextlib.suppress(MutkernError):  # importing it will say what is wrong
            place = helper.parent.relative_to(program.folder)
            sources |= {(place / name).as_posix(): text for name, text in read_candidate(helper).sources}
    return replace(program, sources=tuple(sources.items()))


def _expanded(names: Sequence[str], marker: re.Pattern[str]) -> Iterator[str]:
    for name in names:
        if is_source_text(name) or Path(name).is_file():
            yield name
        elif not Path(name).is_dir():
            raise MutkernError(f"{name}: no such file")
        elif files := kernelbench.files_with(Path(name), marker):
            yield from map(str, files)
        else:
            wanted = "ModelNew" if marker is kernelbench.SOLUTION else "kernel"
            raise MutkernError(f"{name}: no file in this folder defines {wanted}")


def corpus_finder(corpus: PathLike | Imported, name: str | None, is_one: bool = False) -> Finder:
    problems = load_corpus(as_corpus(corpus).root)
    if is_one and len(problems) > 1:
        raise MutkernError(f"{corpus}: it has several problems. Name the folder of one")
    if not (chosen := [loaded for loaded in problems if name in (None, loaded.problem.name)]):
        raise MutkernError(
            f"there is no problem {name}; there are: {', '.join(p.problem.name for p in problems)}"
        )

    def find(program: Program) -> tuple[Path, str]:
        loaded = problem_of(program, chosen)
        return loaded.folder, cache.digest(loaded.digest, [original.sources for original in loaded.originals])

    return find


def benchmark_finder(settings: Imported, name: str | None = None) -> Finder:
    if is_source_text(settings.path):
        texts = {Path("problem.py"): as_if_read(str(settings.path))}
    elif not (path := Path(settings.path)).exists():
        raise MutkernError(f"{path}: no such file")
    else:
        files = [path] if path.is_file() else kernelbench.problem_files(path)
        texts = {file: read_text(file) for file in files if name in (None, file.stem)}
    if not texts or not all(map(kernelbench.PROBLEM.search, texts.values())):
        raise MutkernError(
            f"{next(iter(texts), settings.path)}: there is no KernelBench problem, which defines Model"
        )
    require_known(
        replace(settings, ranges={}), (n for f, t in texts.items() for n in kernelbench.sizes_in(f, t)), ()
    )
    options = replace(settings, path="", solutions=())

    def find(program: Program) -> tuple[Benchmark, str]:
        file = kernelbench.problem_of(program.path, list(texts))
        benchmark = Benchmark(kernelbench.problem_name(file), file.absolute(), texts[file], options)
        return benchmark, cache.digest(texts[file], repr(options))

    return find


def folders_of(entries: Sequence[Entry]) -> set[Path]:
    """The folders that a worker on another machine needs. A lone file travels with its job."""
    programs = (entry.program for entry in entries if entry.program and len(entry.program.sources) > 1)
    problems = {entry.problem for entry in entries if isinstance(entry.problem, Path)}
    return problems | {program.folder for program in programs}
