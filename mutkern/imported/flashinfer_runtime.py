"""Runs a FlashInfer-Bench definition and its solutions."""

import functools
import importlib
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from mutkern import cache
from mutkern.corpus.modules import execute
from mutkern.device.interop.extensions import load_tvm_ffi
from mutkern.device.interop.host_build import SOURCE_SUFFIXES
from mutkern.files import Json
from mutkern.imported.declaration import in_float64


def _arguments(definition: Json, tensors: Sequence[torch.Tensor]) -> list[Any]:
    pairs = zip(definition["inputs"].values(), tensors, strict=True)
    return [x.item() if spec["shape"] is None else x for spec, x in pairs]


def _in_order(definition: Json, result: Any) -> Any:
    return tuple(result[name] for name in definition["outputs"]) if isinstance(result, dict) else result


class Reference:
    """The reference function of a definition, run in float64."""

    def __init__(self, origin: Json) -> None:
        self.definition, self.workloads, self.root = origin["definition"], origin["workloads"], origin["root"]

    @functools.cached_property
    def _run(self) -> Any:
        return execute(self.definition["reference"], "<reference>", "mutkern_flashinfer").run

    def __call__(self, *inputs: torch.Tensor) -> Any:
        with in_float64():
            return _in_order(self.definition, self._run(*_arguments(self.definition, inputs)))


def load_solution(root: Path, origin: Json, details: Json) -> Callable[..., Any]:
    definition, solution = origin["definition"], details["solution"]
    function = _entry_point(root / details["package"], solution)

    def kernel(*inputs: torch.Tensor) -> Any:
        arguments = _arguments(definition, inputs)
        if not solution["spec"].get("destination_passing_style", True):
            return _in_order(definition, function(*arguments))
        sizes = {axis: spec.get("value") for axis, spec in definition["axes"].items()}
        for spec, x in zip(definition["inputs"].values(), inputs, strict=True):
            sizes |= dict(zip(spec["shape"] or (), x.shape, strict=True))
        outputs = tuple(
            torch.empty(
                [sizes[a] for a in spec["shape"] or ()], dtype=getattr(torch, spec["dtype"]), device="cuda"
            )
            for spec in definition["outputs"].values()
        )
        function(*arguments, *outputs)
        return outputs if len(outputs) > 1 else outputs[0]

    return kernel


def _entry_point(package: Path, solution: Json) -> Any:
    file, _, name = solution["spec"]["entry_point"].rpartition("::")
    if solution["spec"]["language"] != "cuda":
        sys.path[:0] = [str(package.parent), str(package)]
        module = ".".join((package.name, *Path(file).with_suffix("").parts))
        return getattr(importlib.import_module(module), name)
    sources = [package / path for path in solution["sources"] if path.endswith(SOURCE_SUFFIXES)]
    if solution["spec"].get("binding") != "torch":
        return getattr(load_tvm_ffi(sources), name)
    from torch.utils import cpp_extension

    return getattr(cpp_extension.load(package.name, list(map(str, sources))), name)


def as_files(origin: Json, details: Json, texts: Mapping[str, str]) -> Any:
    """The names and texts of the solution file and the definition file, as the benchmark reads them."""
    solution = details["solution"]
    sources = [{"path": p, "content": texts[f"{details['package']}/{p}"]} for p in solution["sources"]]
    # The benchmark caches builds by name, and gives up on a name that has failed.
    named = {**solution, "name": f"{solution['name']}_{cache.digest(sources)[:8]}", "sources": sources}
    return ("solution.json", json.dumps(named)), ("definition.json", json.dumps(origin["definition"]))
