"""Reads a FlashInfer-Bench data set: definitions/, solutions/ and workloads/."""

import hashlib
import json
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from mutkern.errors import MutkernError
from mutkern.files import Json, as_if_read, read_text
from mutkern.imported.declaration import Declaration, TensorSpec, identifier, stored_tensor
from mutkern.imported.settings import Imported, given_range, require_known, size_ranges
from mutkern.words import count, listed

_LANGUAGES = ("python", "triton", "cuda")
_MAX_FIXED_WORKLOADS = 2
# The evaluator samples floats from N(0, 1), and clamps fp8 values to 2. Its integers have these ranges.
_NORMAL_RANGE, _FP8_RANGE = (-6.0, 6.0), (-2.0, 2.0)
_INTEGERS = {"bool": (0, 1), "int8": (-128, 127)}


def read(settings: Imported) -> tuple[list[Declaration], list[str]]:
    """Returns the problems of a data set, and a note on each definition or solution that was left out."""
    root, declared, notes = Path(settings.path), list[Declaration](), []
    solutions, workloads = list(_documents(root / "solutions")), list(_documents(root / "workloads"))
    axes, inputs = list[str](), list[str]()
    for path, definition in _documents(root / "definitions"):
        try:
            name = definition["name"]
            matching = [solution for _, solution in solutions if solution.get("definition") == name]
            if not matching:
                continue
            axes += [axis for axis, spec in definition["axes"].items() if spec["type"] == "var"]
            inputs += definition["inputs"]
            usable = []
            for solution in matching:
                if (language := solution["spec"]["language"]) in _LANGUAGES:
                    usable.append(solution)
                else:
                    notes.append(
                        f"{name}: {solution['name']} is left out, because it is written in {language}"
                    )
            cases = [line["workload"] for _, line in workloads if line.get("definition") == name]
            cases = [case for case in cases if _is_within(case, settings)]
            if why := _why_unusable(definition, cases):
                notes.append(f"{name}: it is left out, since {why}")
            elif usable:
                groups = _groups(definition, cases)
                declared += [_declare(definition, group, usable, settings) for group in groups]
        except (KeyError, TypeError, AttributeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise MutkernError(
                f"{path}: in this definition, or a solution or workload of it, {cause}"
            ) from None
    require_known(settings, axes, inputs)
    if not declared:
        raise MutkernError(f"{root}: {'; '.join(notes) or 'no definition here has a solution'}")
    return declared, notes


def _documents(folder: Path) -> Iterator[tuple[Path, Json]]:
    for path in sorted(folder.rglob("*.json*")):
        text = read_text(path)
        for number, part in enumerate(text.split("\n") if path.suffix == ".jsonl" else [text]):
            try:
                if part.strip():
                    yield path, dict(json.loads(part))
            except (ValueError, TypeError) as error:
                line = number + getattr(error, "lineno", 1)
                raise MutkernError(
                    f"{path}:{line}: not a JSON object: {getattr(error, 'msg', error)}"
                ) from None


def _is_within(workload: Json, settings: Imported) -> bool:
    ranges = size_ranges(settings).items()
    return all(low <= workload["axes"].get(axis, low) <= high for axis, (low, high) in ranges)


def _why_unusable(definition: Json, workloads: list[Json]) -> str:
    for spec in (*definition["inputs"].values(), *definition["outputs"].values()):
        if not isinstance(getattr(torch, spec["dtype"], None), torch.dtype):
            return f"torch has no {spec['dtype']}"
    if definition.get("op_type") == "sampling":
        return "its outputs are random"
    return "" if workloads else "it has no workload, or none of the sizes asked for"


def _has_fixed_sizes(definition: Json, workloads: list[Json]) -> bool:
    """Whether each workload must be a problem of its own.

    Stored offsets and indices, and constraints between axes, are valid only for the sizes of one workload.
    """
    variables = [axis for axis, spec in definition["axes"].items() if spec["type"] == "var"]
    is_constrained = any(axis in text for text in definition.get("constraints") or () for axis in variables)
    return is_constrained or any(i["type"] == "safetensors" for w in workloads for i in w["inputs"].values())


def _groups(definition: Json, workloads: list[Json]) -> list[list[Json]]:
    if not _has_fixed_sizes(definition, workloads):
        return [workloads]
    by_size = sorted(workloads, key=lambda workload: math.prod(workload["axes"].values()))
    return [[workload] for workload in by_size[:_MAX_FIXED_WORKLOADS]]


def _declare(
    definition: Json, workloads: list[Json], solutions: list[Json], settings: Imported
) -> Declaration:
    root, is_fixed = Path(settings.path).resolve(), _has_fixed_sizes(definition, workloads)
    name = identifier(definition["name"] + (f"_{workloads[0]['uuid'][:8]}" if is_fixed else ""))
    origin = {"definition": definition, "workloads": workloads, "root": str(root)}
    declared, axis_text = Declaration(name, "flashinfer", origin, max_elements=settings.max_elements), {}
    used = {axis for spec in definition["inputs"].values() for axis in spec["shape"] or ()}
    for axis, spec in definition["axes"].items():
        sizes = [spec["value"]] if spec["type"] == "const" else [w["axes"][axis] for w in workloads]
        asked = None if is_fixed or spec["type"] == "const" else size_ranges(settings).get(axis)
        axis_text[axis] = axis if axis in used else str(sizes[0])
        if axis in used:
            declared.dims[axis] = asked or (min(sizes), max(sizes))

    def tensor_spec(spec: Json, *values: Any) -> TensorSpec:
        return TensorSpec(" ".join(axis_text[axis] for axis in spec["shape"] or ()), spec["dtype"], *values)

    for input, spec in definition["inputs"].items():
        given = [workload["inputs"].get(input, {"type": "random"}) for workload in workloads]
        values = _values(declared, spec["dtype"], given, root, input, settings)
        declared.inputs[input] = tensor_spec(spec, *values)
    declared.outputs = {output: tensor_spec(spec) for output, spec in definition["outputs"].items()}
    stated = [f"{axis} from {low} to {high}" for axis, (low, high) in declared.dims.items() if low < high]
    stated += declared.describe_values()
    scope = "the sizes of this one workload" if is_fixed else count(len(workloads), "workload")
    declared.assumptions.append(f"going by {scope}, legal inputs are contiguous, with {listed(stated)}")
    for solution in solutions:
        declared.solutions[solution["name"]] = _solution(solution)
    declared.allow_tf32_if_used([source["content"] for s in solutions for source in s["sources"]])
    return declared


def _values(
    declared: Declaration, dtype: str, given: list[Json], root: Path, name: str, settings: Imported
) -> tuple[str, Any]:
    is_real = "float" in dtype
    kind, first = "range" if is_real else "integers", given[0]
    if first["type"] == "safetensors":
        tensor = stored_tensor(path := str(root / first["path"]), first["tensor_key"])
        # The hash makes a changed file give a different problem.
        content = tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        declared.origin.setdefault("stored", []).append(hashlib.sha256(content).hexdigest())
        return "stored", (path, first["tensor_key"])
    if first["type"] == "scalar":
        numbers = torch.tensor([each["value"] for each in given]).to(getattr(torch, dtype)).double()
        return kind, given_range(settings, name, False) or (float(numbers.min()), float(numbers.max()))
    real_range = _FP8_RANGE if "float8" in dtype else _NORMAL_RANGE
    drawn = real_range if is_real else _INTEGERS.get(dtype, (-1024, 1023))
    return kind, given_range(settings, name, is_real) or drawn


def _solution(solution: Json) -> tuple[Json, dict[str, str]]:
    package = f"solutions/{identifier(solution['name'])}"
    files = {f"{package}/__init__.py": ""}
    for source in solution["sources"]:
        if (path := PurePosixPath(source["path"])).is_absolute() or ".." in path.parts:
            raise MutkernError(f"the solution {solution['name']} has a file outside its folder: {path}")
        files[f"{package}/{path}"] = as_if_read(source["content"])
    if "::" not in solution["spec"]["entry_point"]:
        raise MutkernError(f"the entry point of the solution {solution['name']} must be FILE::FUNCTION")
    paths = [str(PurePosixPath(source["path"])) for source in solution["sources"]]
    return {"package": package, "solution": solution | {"sources": paths}}, files
