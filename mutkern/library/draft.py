"""Drafts a problem for each function that the tests call, from the calls themselves."""

from __future__ import annotations

import collections
import itertools
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mutkern.library.project import Project

Signature = Mapping[str, Any]
_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
_TILE = 32

_PROBLEM = '''"""A draft, from {calls} of {function} in the tests. Widen it to all that it must handle."""

{torch}from mutkern import {names}

problem = Problem(
    name="{name}",
    # The least and the greatest size that the tests use.
    dims={{
{dims}
    }},
    # The values that they use. Add any constraint, such as UnitRows() or Offsets(...): the search takes all
    # that is written here to be legal. Drop `contiguous` if any strides are.
    inputs={{
{inputs}
    }},
    outputs={{
{outputs}
    }},
    # The unchanged library stands in for a reference. A function that computes in float64 finds finer faults.
    reference=None,
    implementations=[Implementation({files})],
    precision=Precision({precision}),
)
'''

_LAUNCH = """import sys
from pathlib import Path

{imports}sys.path.insert(0, str((Path(__file__).parent / {root}).resolve()))

from {module} import {owner}  # noqa: E402


def kernel({parameters}):
{body}
"""


class Undraftable(Exception):
    """Why."""


@dataclass(frozen=True)
class Draft:
    name: str
    files: dict[str, str]


def drafts(signatures: Sequence[Signature], project: Project, out: Path) -> Iterator[Draft | tuple[str, str]]:
    """A draft for each function, or its name and the reason that there is none."""
    by_function = collections.defaultdict(list)
    for signature in signatures:
        by_function[signature["module"], signature["function"]].append(signature)
    taken: set[str] = set()
    for (module, function), calls in sorted(by_function.items()):
        name = function.removesuffix(".forward").strip("_")
        name = f"{module.rpartition('.')[2]}_{name}" if name in taken else name
        taken.add(name)
        try:
            yield _Drafter(_commonest_kind(calls)).draft(name, project, out / name)
        except Undraftable as reason:
            yield function, str(reason)


def _commonest_kind(calls: list[Signature]) -> list[Signature]:
    """A problem has one dtype for each tensor, and one value for each flag. Float32 is judged most finely."""
    kinds = collections.defaultdict(list)
    for call in calls:
        sizes = {str(n) for a in call["arguments"].values() for n in a.get("shape", ())}
        marks = [
            (a["dtype"], len(a["shape"])) if "shape" in a else "size" if a.get("text") in sizes else a
            for a in (*call["arguments"].values(), *call["outputs"].values())
        ]
        kinds[json.dumps(marks)].append(call)
    return max(kinds.values(), key=lambda own: (own[0]["epsilon"] < 1e-6, len(own)))


class _Drafter:
    def __init__(self, calls: list[Signature]) -> None:
        self.calls, self.first = calls, calls[0]
        self.tensors = [name for name, argument in self.first["arguments"].items() if "shape" in argument]
        # Axes that are equal in every call are one dimension, unless nothing shows that they vary.
        self.dims: dict[str, tuple[int, ...]] = {}
        self.axes: dict[str, list[str]] = {}
        for name in self.tensors:
            self.axes[name] = []
            for sizes in self._sizes("arguments", name):
                same = (dim for dim, own in self.dims.items() if own == sizes)
                dim = next((dim for dim in same if len(set(sizes)) > 1 or dim not in self.axes[name]), None)
                self.axes[name].append(dim or _LETTERS[len(self.dims)])
                self.dims[self.axes[name][-1]] = sizes

    def _sizes(self, part: str, name: str) -> list[tuple[int, ...]]:
        return list(zip(*(call[part][name]["shape"] for call in self.calls), strict=True))

    def draft(self, name: str, project: Project, folder: Path) -> Draft:
        if not self.dims or not self.first["outputs"]:
            raise Undraftable("it takes or gives no tensor")
        if min(map(min, self.dims.values())) < 1:
            raise Undraftable("it is called with empty tensors")
        launch, dims = self._launch(folder), (f'"{dim}": {_dim(sizes)}' for dim, sizes in self.dims.items())
        inputs, outputs = list(map(self._input, self.tensors)), list(map(self._output, self.first["outputs"]))
        files = ["launch.py", *(os.path.relpath(path, folder) for path in project.names)]
        if not any(file.endswith(".py") for file in files[1:]):
            files.append(os.path.relpath(self.first["path"], folder))
        epsilon, used = max(call["epsilon"] for call in self.calls), " ".join((*inputs, *outputs))
        kinds = ["Dim", "Implementation", "Integers", "Precision", "Problem", "Range", "Tensor"]
        problem = _PROBLEM.format(
            calls=f"{len(self.calls)} call{'s' * (len(self.calls) > 1)}",
            function=self.first["function"],
            torch="import torch\n\n" * ("torch." in used),
            names=", ".join(
                kind for kind in kinds if kind not in ("Integers", "Range") or f"{kind}(" in used
            ),
            name=name,
            **{key: _rows(rows) for key, rows in (("dims", dims), ("inputs", inputs), ("outputs", outputs))},
            files=", ".join(map(json.dumps, files)),
            precision='"bfloat16"' if epsilon > 2**-10 else '"float16"' if epsilon > 2**-23 else '"float32"',
        )
        return Draft(name, {"problem.py": problem, "launch.py": launch})

    def _input(self, name: str) -> str:
        seen = [call["arguments"][name] for call in self.calls]
        low, high = min(a["range"][0] for a in seen), max(a["range"][1] for a in seen)
        values = f"Range({_outwards(low, math.floor)}, {_outwards(high, math.ceil)})"
        if "float" not in seen[0]["dtype"]:
            values = f"Integers({int(low)}, {self._bound(name) or int(high)})"
        layout = ", contiguous=True" * all(a["contiguous"] for a in seen)
        return f'"{name}": Tensor("{" ".join(self.axes[name])}", {values}{_dtype(seen[0])}{layout})'

    def _bound(self, name: str) -> str | None:
        """Integers that always stay below a size are most likely indices, and must follow it."""
        highs = [call["arguments"][name]["range"][1] for call in self.calls]
        above = [d for d, sizes in self.dims.items() if all(h < n for h, n in zip(highs, sizes, strict=True))]
        return f'"{min(above, key=lambda dim: sum(self.dims[dim]))}-1"' if above else None

    def _output(self, label: str) -> str:
        axes: list[str] = []
        for sizes in self._sizes("outputs", label):
            axes.append(self._formula(sizes, label, axes))
        name = "".join(c if c.isalnum() else "_" for c in label).strip("_") + "_after" * (
            label in self.tensors
        )
        return f'"{name}": Tensor("{" ".join(axes)}"{_dtype(self.first["outputs"][label])})'

    def _formula(self, sizes: tuple[int, ...], label: str, taken: list[str]) -> str:
        for length in (1, 2, 3):
            for factors in itertools.combinations(sorted(self.dims, key=taken.__contains__), length):
                if tuple(map(math.prod, zip(*(self.dims[dim] for dim in factors), strict=True))) == sizes:
                    return "*".join(factors)
        if len(set(sizes)) == 1:
            return str(sizes[0])
        raise Undraftable(f"the shape of {label} is no product of the inputs' sizes")

    def _launch(self, folder: Path) -> str:
        function, arguments = self.first["function"], list(self.first["arguments"].items())
        positional = self.first["positional"]
        if function.endswith(".forward") and "context" in arguments[0][1]:
            function, arguments, positional = (
                function.replace(".forward", ".apply"),
                arguments[1:],
                positional - 1,
            )
        elif "." in function:
            raise Undraftable("it is a backward pass, a method or a nested function")
        values = [("" if i < positional else f"{n}=") + self._value(n) for i, (n, _) in enumerate(arguments)]
        outputs, is_cupy = list(self.first["outputs"]), any(a.get("cupy") for _, a in arguments)
        body = [f"{name} = {name}.clone()" for name in self.tensors if name in outputs]
        body.append(
            f"{'result = ' * any(o.startswith('result') for o in outputs)}{function}({', '.join(values)})"
        )
        returned = [f"torch.from_dlpack({o})" if is_cupy and o not in self.tensors else o for o in outputs]
        body.append(f"return {', '.join(returned)}")
        imports = "".join(
            f"import {module}\n" for module in ("cupy", "torch") if f"{module}." in "".join(body)
        )
        return _LAUNCH.format(
            imports=imports and f"{imports}\n",
            root=json.dumps(os.path.relpath(self.first["root"], folder)),
            module=self.first["module"],
            owner=function.partition(".")[0],
            parameters=", ".join(self.tensors),
            body="\n".join(f"    {line}" for line in body),
        )

    def _value(self, name: str) -> str:
        seen = [call["arguments"][name] for call in self.calls]
        if "shape" in seen[0]:
            return f"cupy.from_dlpack({name})" if seen[0]["cupy"] else name
        if "text" not in seen[0]:
            raise Undraftable(f"its argument {name} is a {seen[0].get('opaque', 'context')}")
        texts = [argument["text"] for argument in seen]
        if len(set(texts)) == 1:
            return str(texts[0])
        for tensor, axes in self.axes.items():
            for axis, dim in enumerate(axes):
                if list(map(str, self.dims[dim])) == texts:
                    return f"{tensor}.shape[{axis}]"
        raise Undraftable(f"its argument {name} is not always the size of the same axis")


def _dim(sizes: tuple[int, ...]) -> str:
    tile = f", tile={_TILE}" if min(sizes) < max(sizes) >= 2 * _TILE else ""
    # Tests that use only round sizes may do so because the kernel needs them.
    step = math.gcd(*sizes, 16)
    multiple = f", multiple_of={step}" if step > 1 and min(sizes) < max(sizes) else ""
    return f"Dim({min(sizes)}, {max(sizes)}{tile}{multiple})"


def _dtype(tensor: Signature) -> str:
    return "" if tensor["dtype"] == "torch.float32" else f", dtype={tensor['dtype']}"


def _outwards(value: float, direction: Any) -> str:
    """To two digits."""
    step = 10.0 ** (math.floor(math.log10(abs(value))) - 1) if value else 1
    return f"{direction(value / step) * step:.3g}"


def _rows(rows: Any) -> str:
    return "\n".join(f"        {row}," for row in rows)
