"""Reads KernelBench files: a problem defines `Model`, and each of its solutions `ModelNew`."""

import os
import re
from dataclasses import asdict
from pathlib import Path

from mutkern.errors import MutkernError, describe
from mutkern.files import read_text
from mutkern.imported.constants import constants
from mutkern.imported.declaration import Declaration
from mutkern.imported.kernelbench_declare import Fit, asked_sizes, convolves, declare, with_sizes
from mutkern.imported.kernelbench_sizes import Sizes, scaled_down
from mutkern.imported.settings import Imported, require_known

PROBLEM = re.compile(r"^class Model\b", re.MULTILINE)
SOLUTION = re.compile(r"^(class ModelNew\b|ModelNew =)", re.MULTILINE)


def _python_files(path: Path) -> list[Path]:
    found = (f for f in path.rglob("*.py") if not any(part[0] == "." for part in f.relative_to(path).parts))
    return [path] if path.is_file() else sorted(file for file in found if file.is_file())


def files_with(path: Path, marker: re.Pattern[str]) -> list[Path]:
    return [file for file in _python_files(path) if marker.search(file.read_text("utf-8-sig", "replace"))]


def problem_files(path: Path) -> list[Path]:
    solutions = set(files_with(path, SOLUTION))
    return [file for file in files_with(path, PROBLEM) if file not in solutions]


def is_kernelbench(settings: Imported) -> bool:
    texts = [file.read_text("utf-8-sig", "replace") for file in _python_files(Path(settings.path))]
    is_ours = any("mutkern" in text and "Problem(" in text for text in texts)
    return not is_ours and any(PROBLEM.search(text) or SOLUTION.search(text) for text in texts)


def sizes_in(file: Path, text: str) -> Sizes:
    try:
        return constants(text)
    except SyntaxError as error:
        raise MutkernError(f"{file}:{error.lineno}: syntax error: {error.msg}") from None


def problem_name(file: Path) -> str:
    return file.resolve().parent.name if file.stem in ("problem", "reference") else file.stem


def read(settings: Imported) -> tuple[list[Declaration], list[str]]:
    """Returns the problems that have a solution. The list of notes is always empty."""
    path, given = Path(settings.path), list(map(Path, settings.solutions))
    for file in given:
        if not SOLUTION.search(read_text(file)):
            raise MutkernError(
                f"{file}: a KernelBench solution defines the class ModelNew; this file does not"
            )
    if not (problems := problem_files(path)):
        raise MutkernError(f"{path}: there is no KernelBench problem, which defines Model")
    if not (solutions := given or files_with(path, SOLUTION)):
        raise MutkernError(
            f"{path}: there is no KernelBench solution, which defines ModelNew. Name one with --solution"
        )
    pairs: dict[Path, list[Path]] = {}
    for solution in solutions:
        pairs.setdefault(problem_of(solution, problems), []).append(solution)
    declared, sizes = [], list[str]()
    for problem, files in pairs.items():
        texts = {file: read_text(file) for file in (problem, *files)}
        sizes += {file: sizes_in(file, text) for file, text in texts.items()}[problem]
        try:
            named = {_name(file, settings): texts[file] for file in files}
            declared.append(_declare(problem_name(problem), texts[problem], named, settings))
        except Exception as error:
            raise MutkernError(f"{problem}: {describe(error)}") from None
    require_known(settings, sizes, (name for problem in declared for name in problem.inputs))
    return declared, []


def _name(solution: Path, settings: Imported) -> str:
    name = os.path.relpath(solution, settings.path)
    return solution.name if name.startswith("..") else name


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


def _declare(name: str, source: str, solutions: dict[str, str], settings: Imported) -> Declaration:
    largest = {constant: high for constant, (_, high) in asked_sizes(source, settings).items()}
    fit = Fit(scaled_down(source, largest, settings.max_elements))
    declared = declare(name, source, fit, settings)
    for file, text in solutions.items():
        details = {"file": file, "pairing": asdict(fit.pairing)}
        declared.solutions[file.removesuffix(".py")] = (details, {file: with_sizes(text, source, fit.sizes)})
    declared.allow_tf32_if_used(list(solutions.values()), convolves(declared.origin))
    return declared
