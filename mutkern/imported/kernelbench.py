"""Reads KernelBench files: a problem defines `Model`, and each of its solutions `ModelNew`."""

import os
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from mutkern import cache
from mutkern.errors import MutkernError, describe
from mutkern.files import read_text
from mutkern.imported.constants import constants
from mutkern.imported.declaration import Declaration
from mutkern.imported.kernelbench_declare import Fit, asked_sizes, declare, with_sizes
from mutkern.imported.kernelbench_sizes import Sizes, scaled_down
from mutkern.imported.settings import Imported, require_known
from mutkern.model import Exclusion
from mutkern.report.privacy import from_here, without_paths
from mutkern.report.schema import Unaudited

PROBLEM = re.compile(r"^class Model\b", re.MULTILINE)
SOLUTION = re.compile(r"^(class ModelNew\b|ModelNew =)", re.MULTILINE)


@dataclass(frozen=True)
class Solution:
    path: Path
    name: str  # in reports and in the ids of its mutants
    text: str
    problem: Path
    source: str  # of the problem
    others: tuple[tuple[str, str], ...] = ()  # the names and texts of the CUDA files that it reads


def _python_files(path: Path) -> list[Path]:
    found = (f for f in path.rglob("*.py") if not any(part[0] == "." for part in f.relative_to(path).parts))
    return [path] if path.is_file() else sorted(file for file in found if file.is_file())


def files_with(path: Path, marker: re.Pattern[str]) -> list[Path]:
    """A file that cannot be opened may be a solution, and must then be reported."""
    texts = ((file, _text_of(file)) for file in _python_files(path))
    return [file for file, text in texts if (marker is not PROBLEM if text is None else marker.search(text))]


def _text_of(file: Path) -> str | None:
    try:
        return file.read_text("utf-8-sig", "replace")
    except OSError:
        return None


def problem_files(path: Path) -> list[Path]:
    solutions = set(files_with(path, SOLUTION))
    return [file for file in files_with(path, PROBLEM) if file not in solutions]


def is_kernelbench(settings: Imported) -> bool:
    texts = [_text_of(file) or "" for file in _python_files(Path(settings.path))]
    is_ours = any("mutkern" in text and "Problem(" in text for text in texts)
    return not is_ours and any(PROBLEM.search(text) or SOLUTION.search(text) for text in texts)


def sizes_in(file: Path, text: str) -> Sizes:
    try:
        return constants(text)
    except SyntaxError as error:
        raise MutkernError(f"{file}:{error.lineno}: syntax error: {error.msg}") from None
    except (ValueError, ArithmeticError, RecursionError, MemoryError) as error:
        raise MutkernError(describe(error, file)) from None


def problem_name(file: Path) -> str:
    return file.resolve().parent.name if file.stem in ("problem", "reference") else file.stem


def read(settings: Imported) -> tuple[list[Solution], list[Unaudited]]:
    """Finds each solution's problem. Returns those that can be read, and a row for each other one."""
    path = Path(settings.path)
    if not (problems := problem_files(path)):
        raise MutkernError(f"{path}: there is no KernelBench problem, which defines Model")
    files = list(dict.fromkeys(map(Path, settings.solutions))) or files_with(path, SOLUTION)
    if not files:
        raise MutkernError(
            f"{path}: there is no KernelBench solution, which defines ModelNew. Name one with --solution"
        )
    if missing := [file for file in files if not file.exists()]:
        raise MutkernError(f"{missing[0]}: no such file")
    solutions, rows, names = [], [], _names(files, path)
    for file in files:
        why = Exclusion.UNREADABLE
        try:
            sizes_in(file, text := read_text(file))
            if not SOLUTION.search(text):
                raise MutkernError("a KernelBench solution defines the class ModelNew; this file does not")
            why = Exclusion.NO_PROBLEM
            problem = problem_of(file, problems)
            sizes_in(problem, source := read_text(problem))
            solutions.append(Solution(file, names[file], text, problem, source))
        except MutkernError as error:
            rows.append(row_for(file, names[file], why, str(error)))
    if solutions:
        require_known(replace(settings, ranges={}), (n for s in solutions for n in constants(s.source)), ())
    return solutions, rows


def row_for(file: Path, name: str, why: Exclusion, reason: str) -> Unaudited:
    for form in (file.absolute(), file, file.name):
        reason = re.sub(rf"^{re.escape(str(form))}:(\d+:)? ", lambda m: f"line {m[1]} " * bool(m[1]), reason)
    return Unaudited(file=from_here(file) or name, reason_code=why, reason=without_paths(reason))


def _names(files: list[Path], corpus: Path) -> dict[Path, str]:
    """Names each solution by its path in the corpus, or else by as much of its path as tells it apart."""
    inside = {file: os.path.relpath(file, corpus) for file in files}
    names = {file: name for file, name in inside.items() if not name.startswith("..")}
    for file in reversed([file for file in files if file not in names]):
        parts, taken = Path(os.path.normpath(file.absolute())).parts[1:], set(names.values())
        tails = ["/".join(parts[start:]) for start in reversed(range(len(parts)))]
        names[file] = next((tail for tail in tails if tail not in taken), tails[-1])
    return names


def problem_of(solution: Path, problems: list[Path]) -> Path:
    """Finds the problem that a solution solves.

    It is the only problem, the only one in the same folder, or the one that the solution's path refers to.
    """
    run = re.search(r"(?:level_?(\d+)[_/])?problem_?(\d+)(?!\d)", "/".join(solution.parts[-3:]))
    numbered = [p for p in problems if run and p.name.startswith(f"{run[2]}_")]
    in_its_folder = [p for p in problems if p.stem in solution.parts[:-1]]
    for found in (
        problems,
        [p for p in problems if p.parent.resolve() == solution.parent.resolve()],
        [p for p in numbered if run and not (run[1] and re.fullmatch(r"level\d+", p.parent.name))],
        [p for p in numbered if run and p.parent.name == f"level{run[1]}"],
        [p for p in problems if re.match(rf"{re.escape(p.stem)}[._-]", solution.name)],
        in_its_folder,
        [p for p in in_its_folder if p.parent.name in solution.parts],
    ):
        if len(found) == 1:
            return found[0]
    raise MutkernError(
        f"{solution}: which problem does it solve? Start its name with that of the problem's file"
    )


def assumed_fit(solution: Solution, settings: Imported) -> tuple[Fit, Declaration]:
    """The first sizes that screening would try, for a command that runs no solution."""
    source = solution.source
    largest = {constant: high for constant, (_, high) in asked_sizes(source, settings).items()}
    fit = Fit(scaled_down(source, largest, settings.max_elements))
    return fit, declare(problem_name(solution.problem), source, fit, settings)


def declarations(
    fitted: Iterable[tuple[Solution, Fit, Declaration]], settings: Imported
) -> list[Declaration]:
    """Puts each solution into a problem. Solutions share one only if their declarations are equal."""
    problems: dict[str, Declaration] = {}
    for solution, fit, given in fitted:
        own = replace(given, solutions={}, tf32=False, assumptions=list(given.assumptions))
        own.allow_tf32_if_used([solution.text], given.tf32)
        if (key := cache.digest(asdict(own))) not in problems:
            earlier = sum(other.benchmark == given.name for other in problems.values())
            name = f"{given.name}-{earlier + 1}" if earlier else given.name
            problems[key] = replace(own, name=name, benchmark=given.name)
        pairing = fit.pairing
        if pairing.copied or settings.weights == "copy":
            # A harness copies every weight, so no mutant of their initial values can be a fault.
            pairing = replace(pairing, copied=[*pairing.copied, *pairing.equal])
            assumption = f"the weights of Model are copied into {solution.name}"
            problems[key].assumptions += [assumption] * bool(pairing.copied)
        details = {"file": solution.name, "pairing": asdict(pairing)}
        texts = {solution.name: with_sizes(solution.text, solution.source, fit.sizes)}
        texts |= {str(Path(solution.name).parent / name): text for name, text in solution.others}
        problems[key].solutions[solution.name.removesuffix(".py")] = (details, texts)
    return list(problems.values())
