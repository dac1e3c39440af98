"""Reads KernelBench files: a problem defines `Model`, and each of its solutions `ModelNew`."""

import inspect
import os
import re
from pathlib import Path
from typing import Any

import torch

from mutkern.device.runner import as_tuple
from mutkern.errors import MutkernError, describe
from mutkern.files import read_text
from mutkern.imported.constants import constants, with_constants
from mutkern.imported.declaration import Declaration, TensorSpec, identifier
from mutkern.imported.kernelbench_runtime import Reference
from mutkern.imported.kernelbench_sizes import Sample, describe_shapes, scaled_down
from mutkern.imported.settings import Imported, given_range, require_known, size_ranges
from mutkern.private_api import ConvolutionModule
from mutkern.words import listed

_PROBLEM, _SOLUTION = (re.compile(rf"^class {name}\b", re.MULTILINE) for name in ("Model", "ModelNew"))
# KernelBench-Verified treats inputs as legal if they are up to three times as large, or negated.
_RANGE_FACTOR = 3


def _python_files(settings: Imported) -> list[Path]:
    path = Path(settings.path)
    found = (f for f in path.rglob("*.py") if not any(part[0] == "." for part in f.relative_to(path).parts))
    return [path] if path.is_file() else sorted(found)


def is_kernelbench(settings: Imported) -> bool:
    texts = [file.read_text("utf-8-sig", "replace") for file in _python_files(settings)]
    is_ours = any("mutkern" in text and "Problem(" in text for text in texts)
    return not is_ours and any(_PROBLEM.search(text) or _SOLUTION.search(text) for text in texts)


def read(settings: Imported) -> tuple[list[Declaration], list[str]]:
    """Returns the problems that have a solution. The list of notes is always empty."""
    texts = {file: read_text(file) for file in (*_python_files(settings), *map(Path, settings.solutions))}
    given = list(map(Path, settings.solutions))
    solutions = [file for file, text in texts.items() if _SOLUTION.search(text)]
    for file in given:
        if file not in solutions:
            raise MutkernError(
                f"{file}: a KernelBench solution defines the class ModelNew; this file does not"
            )
    problems = [file for file, text in texts.items() if _PROBLEM.search(text) and file not in solutions]
    if not problems:
        raise MutkernError(f"{settings.path}: there is no KernelBench problem, which defines Model")
    if not solutions:
        hint = "Name one with --solution"
        raise MutkernError(
            f"{settings.path}: there is no KernelBench solution, which defines ModelNew. {hint}"
        )
    pairs: dict[Path, list[Path]] = {}
    for solution in given or solutions:
        pairs.setdefault(_problem_of(solution, problems), []).append(solution)
    declared = []
    for problem, files in pairs.items():
        for file in (problem, *files):
            try:
                constants(texts[file])
            except SyntaxError as error:
                raise MutkernError(f"{file}:{error.lineno}: syntax error: {error.msg}") from None
        try:
            name = problem.resolve().parent.name if problem.stem in ("problem", "reference") else problem.stem
            named = {_name(file, settings): texts[file] for file in files}
            declared.append(_declare(name, texts[problem], named, settings))
        except Exception as error:
            raise MutkernError(f"{problem}: {describe(error)}") from None
    sizes = (name for problem in pairs for name in constants(texts[problem]))
    require_known(settings, sizes, (name for problem in declared for name in problem.inputs))
    return declared, []


def _name(solution: Path, settings: Imported) -> str:
    name = os.path.relpath(solution, settings.path)
    return solution.name if name.startswith("..") else name


def _problem_of(solution: Path, problems: list[Path]) -> Path:
    """Finds the problem that a solution solves.

    It is the only problem, the only one in the same folder, or the one that the solution's file name refers
    to.
    """
    run = re.match(r"level_(\d+)_problem_(\d+)_", solution.name)
    numbered = [p for p in problems if run and p.name.startswith(f"{run[2]}_")]
    for found in (
        problems,
        [p for p in problems if p.parent == solution.parent],
        numbered,
        [p for p in numbered if run and p.parent.name == f"level{run[1]}"],
        [p for p in problems if re.match(rf"{re.escape(p.stem)}[._-]", solution.name)],
    ):
        if len(found) == 1:
            return found[0]
    raise MutkernError(
        f"{solution}: which problem does it solve? Start its name with that of the problem's file"
    )


def _declare(name: str, source: str, solutions: dict[str, str], settings: Imported) -> Declaration:
    published, asked = constants(source), size_ranges(settings)
    asked = {constant: ends for constant, ends in asked.items() if constant in published}
    largest = {constant: high for constant, (_, high) in asked.items()}
    sizes = scaled_down(source, largest, settings.max_elements)
    source = with_constants(source, sizes)
    sample = Sample.of(source, "cpu")
    # Arguments that are not tensors stay as they are.
    template = [None if isinstance(x, torch.Tensor) else [x] for x in sample.arguments]
    declared = Declaration(identifier(name), "kernelbench", {"source": source, "template": template})
    declared.max_elements = settings.max_elements
    declared.dims, shapes = describe_shapes(source, asked)
    if changes := [f"{c} {published[c]} -> {sizes[c]}" for c in sizes if sizes[c] != published[c]]:
        declared.assumptions.append(f"sizes are changed ({', '.join(changes)}), which can change a verdict")
    _declare_inputs(declared, sample, shapes, settings)
    outputs = zip(sample.outputs, shapes[len(declared.inputs) :], strict=True)
    for i, (output, shape) in enumerate(outputs):
        declared.outputs[f"output{i or ''}"] = TensorSpec(shape, _dtype(output))
    for file, text in solutions.items():
        # A solution may carry a copy of the problem's constants.
        copied = {key: sizes[key] for key, value in constants(text).items() if published.get(key) == value}
        declared.solutions[file.removesuffix(".py")] = ({"file": file}, {file: with_constants(text, copied)})
    convolves = any(isinstance(m, ConvolutionModule) for m in sample.model.modules())
    declared.allow_tf32_if_used(list(solutions.values()), convolves)
    return declared


def _declare_inputs(declared: Declaration, sample: Sample, shapes: list[str], settings: Imported) -> None:
    names = [*inspect.signature(sample.model.forward).parameters]
    names += [f"input{i}" for i in range(len(names), len(sample.arguments))]
    tensors = {n: x for n, x in zip(names, sample.arguments, strict=False) if isinstance(x, torch.Tensor)}
    # Negative inputs are not legal if the reference then gives NaN, as a logarithm does.
    negated = [-_RANGE_FACTOR * x.double() if x.is_floating_point() else x for x in tensors.values()]
    takes_both_signs = all(y.isfinite().all() for y in as_tuple(Reference(declared.origin)(*negated)))
    for (name, x), shape in zip(tensors.items(), shapes, strict=False):
        ends: Any = given_range(settings, name, x.is_floating_point())
        if ends is None and x.is_floating_point() and not torch.equal(x, x.round()):
            limit = _RANGE_FACTOR * float(f"{float(x.abs().max()):.1g}")
            ends = (-limit, limit) if takes_both_signs else tuple(float(end) for end in x.aminmax())
        ends = ends or (int(x.min()), int(x.max()))
        kind = "range" if x.is_floating_point() else "integers"
        declared.inputs[name] = TensorSpec(shape, _dtype(x), kind, ends)
    is_fixed = all(low == high for low, high in declared.dims.values())
    sizes = "only these sizes" if is_fixed else "the sizes given"
    values = listed([*declared.describe_values()])
    declared.assumptions.append(f"legal inputs are contiguous, of {sizes}, with {values}")


def _dtype(tensor: torch.Tensor) -> str:
    """The name of a tensor's dtype in KernelBench's evaluator, which casts floats to float32 by default."""
    return "float32" if tensor.is_floating_point() else str(tensor.dtype).removeprefix("torch.")
