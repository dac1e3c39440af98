"""Drafts a problem for each function that the tests call, from the calls themselves."""

import collections
import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from mutkern.corpus.overlay import home_of
from mutkern.corpus.program import Program
from mutkern.subjects.library.signatures import Array, Constant, Signature
from mutkern.words import count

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
    """A function cannot be written as a problem. The message says why."""


def draft_all(
    signatures: Sequence[Signature], program: Program, out: Path
) -> tuple[dict[Path, str], dict[str, str]]:
    """Returns the text of each file to write, and the reason for each function that has no draft."""
    by_function = collections.defaultdict(list)
    for signature in signatures:
        by_function[signature.module, signature.function].append(signature)
    taken, files, left_out = set[str](), dict[Path, str](), {}
    for (module, function), calls in sorted(by_function.items()):
        name = function.removesuffix(".forward").strip("_")
        name = f"{module.rpartition('.')[2]}_{name}" if name in taken else name
        taken.add(name)
        for index, (optional, group) in enumerate(_by_optional_tensors(calls).items()):
            suffix = f" with {', '.join(optional)}" * (index > 0)
            folder, drafted = name + "_".join(suffix.replace(",", "").split(" ")), _commonest_kind(group)
            try:
                texts = _Drafter(drafted).draft(folder, program, out.resolve() / folder)
            except Undraftable as reason:
                left_out[function + suffix] = str(reason)
                continue
            files |= {out / folder / file: text for file, text in texts.items()}
            if len(drafted) < len(group):
                others = f"{len(group) - len(drafted)} of the {len(group)} calls of {function}{suffix}"
                left_out[others] = "their dtypes, ranks or constants differ from those of its draft"
    return files, left_out


def _by_optional_tensors(calls: list[Signature]) -> dict[tuple[str, ...], list[Signature]]:
    """Groups the calls by the tensors that only some of them pass. The group with the fewest comes first."""
    given = [[name for name, a in call.arguments.items() if isinstance(a, Array)] for call in calls]
    groups = collections.defaultdict(list)
    for call, names in zip(calls, given, strict=True):
        groups[tuple(name for name in names if not all(name in others for others in given))].append(call)
    return dict(sorted(groups.items(), key=lambda item: (len(item[0]), item[0])))


def _commonest_kind(calls: list[Signature]) -> list[Signature]:
    """A problem has one dtype for each tensor, and one value for each flag. Float32 is judged most finely."""
    kinds = collections.defaultdict(list)
    for call in calls:
        sizes = {str(n) for a in call.arguments.values() if isinstance(a, Array) for n in a.shape}
        marks = (
            (a.dtype, len(a.shape)) if isinstance(a, Array) else "size" if a.text in sizes else a
            for a in (*call.arguments.values(), *call.outputs.values())
        )
        kinds[tuple(marks)].append(call)
    return max(kinds.values(), key=lambda group: (_is_precise(group[0]), len(group)))


def _is_precise(call: Signature) -> bool:
    tensors = (a for a in (*call.arguments.values(), *call.outputs.values()) if isinstance(a, Array))
    is_low = any("float16" in array.dtype or "float8" in array.dtype for array in tensors)
    return call.precision.epsilon < 1e-6 and not is_low


class _Drafter:
    """Writes one problem from calls that differ only in their sizes and values."""

    def __init__(self, calls: list[Signature]) -> None:
        self.calls, self.first = calls, calls[0]
        seen = {name: [call.arguments[name] for call in calls] for name in self.first.arguments}
        self.tensors = {n: arrays for n in seen if (arrays := [a for a in seen[n] if isinstance(a, Array)])}
        self.constants = {name: [a for a in seen[name] if isinstance(a, Constant)] for name in seen}
        # Axes that are equal in every call are one dimension, unless nothing shows that they vary.
        self.dims: dict[str, tuple[int, ...]] = {}
        self.axes: dict[str, list[str]] = {}
        for name, arrays in self.tensors.items():
            self.axes[name] = []
            for sizes in zip(*(array.shape for array in arrays), strict=True):
                same = (dim for dim, known in self.dims.items() if known == sizes)
                dim = next((dim for dim in same if len(set(sizes)) > 1 or dim not in self.axes[name]), None)
                self.axes[name].append(dim or _LETTERS[len(self.dims)])
                self.dims[self.axes[name][-1]] = sizes

    def draft(self, name: str, program: Program, folder: Path) -> dict[str, str]:
        if not self.dims or not self.first.outputs:
            raise Undraftable("it takes or gives no tensor")
        if min(map(min, self.dims.values())) < 1:
            raise Undraftable("it is called with empty tensors")
        launch, dims = self._launch(folder), (f'"{dim}": {_dim(sizes)}' for dim, sizes in self.dims.items())
        inputs, outputs = list(map(self._input, self.tensors)), list(map(self._output, self.first.outputs))
        files = ["launch.py", *(os.path.relpath(path, folder) for path in program.library)]
        # Each variant gets its own copy of the packages of these files, and the launch code must be in one.
        if home_of(self.first.path) not in {
            home_of(path) for path in program.library if path.suffix == ".py"
        }:
            files.append(os.path.relpath(self.first.path, folder))
        coarsest = max(self.calls, key=lambda call: call.precision.epsilon)
        used = " ".join((*inputs, *outputs))
        kinds = ["Dim", "Implementation", "Integers", "Offsets", "Precision", "Problem", "Range", "Tensor"]
        problem = _PROBLEM.format(
            calls=count(len(self.calls), "call"),
            function=self.first.function,
            torch="import torch\n\n" * ("torch." in used),
            names=", ".join(
                kind for kind in kinds if kind not in ("Integers", "Offsets", "Range") or f"{kind}(" in used
            ),
            name=name,
            **{key: _rows(rows) for key, rows in (("dims", dims), ("inputs", inputs), ("outputs", outputs))},
            files=", ".join(map(json.dumps, files)),
            precision=json.dumps(coarsest.precision.arithmetic),
        )
        return {"problem.py": problem, "launch.py": launch}

    def _input(self, name: str) -> str:
        seen = self.tensors[name]
        low, high = min(array.low for array in seen), max(array.high for array in seen)
        values = f"Range({_outwards(low, math.floor)}, {_outwards(high, math.ceil)})"
        if "float" not in seen[0].dtype:
            values = f"Integers({int(low)}, {self._bound(name) or int(high)})"
            ends = tuple(array.high for array in seen if array.may_be_offsets)
            values = next((f'Offsets("{dim}")' for dim, sizes in self.dims.items() if sizes == ends), values)
        layout = ", contiguous=True" * all(array.is_contiguous for array in seen)
        return f'"{name}": Tensor("{" ".join(self.axes[name])}", {values}{_dtype(seen[0])}{layout})'

    def _bound(self, name: str) -> str | None:
        """Integers that always stay below a size are most likely indices, and must follow it."""
        highs = [array.high for array in self.tensors[name]]
        above = [d for d, sizes in self.dims.items() if all(h < n for h, n in zip(highs, sizes, strict=True))]
        return f'"{min(above, key=lambda dim: sum(self.dims[dim]))}-1"' if above else None

    def _output(self, label: str) -> str:
        axes: list[str] = []
        for sizes in zip(*(call.outputs[label].shape for call in self.calls), strict=True):
            axes.append(self._formula(sizes, label, axes))
        name = "".join(c if c.isalnum() else "_" for c in label).strip("_")
        name += "_after" if label in self.tensors else ""
        return f'"{name}": Tensor("{" ".join(axes)}"{_dtype(self.first.outputs[label])})'

    def _formula(self, sizes: tuple[int, ...], label: str, taken: list[str]) -> str:
        for length in (1, 2, 3):
            for factors in itertools.combinations(sorted(self.dims, key=taken.__contains__), length):
                if tuple(map(math.prod, zip(*(self.dims[dim] for dim in factors), strict=True))) == sizes:
                    return "*".join(factors)
        if len(set(sizes)) == 1:
            return str(sizes[0])
        raise Undraftable(f"the shape of {label} is no product of the inputs' sizes")

    def _launch(self, folder: Path) -> str:
        function, names, positional = self.first.function, list(self.first.arguments), self.first.positional
        if function.endswith(".forward") and any(a.is_context for a in self.constants[names[0]]):
            function, names, positional = function.replace(".forward", ".apply"), names[1:], positional - 1
        elif "." in function:
            raise Undraftable("it is a backward pass, a method or a nested function")
        values = [("" if i < positional else f"{n}=") + self._value(n) for i, n in enumerate(names)]
        outputs, is_cupy = list(self.first.outputs), any(seen[0].is_cupy for seen in self.tensors.values())
        body = [f"{name} = {name}.clone()" for name in self.tensors if name in outputs]
        target = "result = " if any(output.startswith("result") for output in outputs) else ""
        body.append(f"{target}{function}({', '.join(values)})")
        returned = [f"torch.from_dlpack({o})" if is_cupy and o not in self.tensors else o for o in outputs]
        body.append(f"return {', '.join(returned)}")
        imports = "".join(f"import {name}\n" for name in ("cupy", "torch") if f"{name}." in "".join(body))
        return _LAUNCH.format(
            imports=imports and f"{imports}\n",
            root=json.dumps(os.path.relpath(self.first.root, folder)),
            module=self.first.module,
            owner=function.partition(".")[0],
            parameters=", ".join(self.tensors),
            body="\n".join(f"    {line}" for line in body),
        )

    def _value(self, name: str) -> str:
        if name in self.tensors:
            return f"cupy.from_dlpack({name})" if self.tensors[name][0].is_cupy else name
        if None in (texts := [constant.text for constant in self.constants[name]]):
            raise Undraftable(f"its argument {name} is a {self.constants[name][0].kind}")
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


def _dtype(array: Array) -> str:
    return "" if array.dtype == "torch.float32" else f", dtype={array.dtype}"


def _outwards(value: float, direction: Callable[[float], int]) -> str:
    """Rounds to two digits in the given direction."""
    step = 10.0 ** (math.floor(math.log10(abs(value))) - 1) if value else 1
    return f"{direction(value / step) * step:.3g}"


def _rows(rows: Iterable[str]) -> str:
    return "\n".join(f"        {row}," for row in rows)
