"""Finds by experiment which shapes a KernelBench problem has, and how they depend on its constants."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mutkern.corpus.calling import as_tuple
from mutkern.errors import MutkernError
from mutkern.imported import kernelbench_problem as kb
from mutkern.imported.constants import constants, with_constants
from mutkern.private_api import DispatchMode, tree_leaves
from mutkern.witness.rounding import product_length

Shape = tuple[int, ...]
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


@dataclass
class Shapes:
    """What one run of a problem's model makes. It runs on the meta device, and so takes no memory."""

    settings: str = ""
    parameters: int = 0
    inputs: list[Shape] = field(default_factory=list)
    outputs: list[Shape] = field(default_factory=list)  # none, if the model needs the values of a tensor
    steps: list[Shape] = field(default_factory=list)  # the result of each operator
    products: int = 0  # multiplications in matrix products and convolutions

    @property
    def elements(self) -> int:
        return self.parameters + sum(map(math.prod, (*self.inputs, *self.outputs)))

    @property
    def largest(self) -> int:
        return max(map(math.prod, (*self.inputs, *self.steps)))

    @property
    def work(self) -> int:
        """A rough measure of the time of one run, in elements."""
        return self.elements + sum(map(math.prod, self.steps)) // 2 + self.products // 32

    def changed_from(self, other: Shapes) -> set[tuple[int, int]]:
        """The sizes of axes that differ between another run and this one."""
        pairs = [*zip([*other.inputs, *other.outputs], [*self.inputs, *self.outputs], strict=False)]
        if len(other.steps) == len(self.steps):  # a loop may have become shorter
            pairs += zip(other.steps, self.steps, strict=True)
        return {(was, now) for a, b in pairs for was, now in zip(a, b, strict=False) if was != now}


class _Tracer(DispatchMode):
    def __init__(self, shapes: Shapes) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._shapes = shapes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(first := next(iter(tree_leaves(result)), None), torch.Tensor) and not func.is_view:
            self._shapes.steps.append(tuple(first.shape))
            self._shapes.products += first.numel() * product_length(func, args)
        return result


class _OneTimeStep(TorchFunctionMode):
    """Runs a recurrent layer for one step only. The meta device would take seconds for all of them."""

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self._shapes = shapes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _RECURRENT or not isinstance(args[-1], bool) or isinstance(args[3], list):
            return func(*args, **(kwargs or {}))
        sequence, axis, before = args[0], int(args[-1]), self._shapes.products  # the last is batch_first
        output, *states = func(sequence.narrow(axis, 0, 1), *args[1:])
        self._shapes.products += (self._shapes.products - before) * sequence.shape[axis]
        return output.expand(*sequence.shape[:2], -1).contiguous(), *states


@functools.lru_cache(maxsize=64)
def shapes_of(source: str) -> Shapes:
    shapes = Shapes()
    with kb.on_device("meta"), torch.no_grad():
        problem = kb.execute_problem(source)
        arguments, settings = kb.draw_inputs(problem, device="meta"), kb.init_inputs(problem)
    shapes.settings, shapes.inputs = repr(settings), [tuple(x.shape) for x in kb.tensors_in(arguments)]
    try:
        model = _without_memory(problem["Model"], settings)
        with kb.on_device("meta"), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            shapes.parameters = sum(x.numel() for x in model.parameters())
            with _OneTimeStep(shapes), _Tracer(shapes):
                shapes.outputs = [tuple(y.shape) for y in as_tuple(model(*arguments))]
    except (RuntimeError, NotImplementedError, TypeError) as error:
        if "meta" not in str(error).lower():  # meta tensors have no values
            raise
    return shapes


def _without_memory(kind: Any, settings: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):
        try:
            with kb.on_device("meta"):
                return kb.build_model(kind, settings)
        except (RuntimeError, NotImplementedError):  # it reads a tensor's values as it is built
            with kb.on_device("cpu"):
                return kb.build_model(kind, settings).to("meta")


def formulas(
    source: str, shapes: list[Shape], asked: Mapping[str, tuple[int, int]]
) -> tuple[dict[str, Any], list[str]]:
    """Returns the problem's dimensions, and the `shapes` of its inputs and outputs in terms of them."""
    axes, dims = [[str(size) for size in shape] for shape in shapes], {}
    for name, size in constants(source).items():
        low, high = asked.get(name, (size, size))
        if low < high:
            _express_axes_by(source, name, size, axes)
            dims[name] = (low, high)
            continue
        for own, shape in zip(axes, _input_shapes(with_constants(source, {name: 2 * size})), strict=False):
            for axis, other in enumerate(shape[: len(own)]):
                if own[axis] == str(size) and other == 2 * size:
                    own[axis], dims[name] = name, (size, size)
    if not dims:  # a problem needs at least one dimension
        first = next(own for own in axes if own)
        dims["size"], first[0] = (int(first[0]),) * 2, "size"
    return dims, [" ".join(own) for own in axes]


def _input_shapes(source: str) -> list[Shape]:
    try:
        with kb.on_device("meta"):
            return [
                tuple(x.shape) for x in kb.tensors_in(kb.draw_inputs(kb.execute_problem(source), 0, "meta"))
            ]
    except Exception:  # the constant cannot change alone
        return []


def _express_axes_by(source: str, name: str, size: int, axes: list[list[str]]) -> None:
    """Rewrites each axis that changes with a constant as a linear formula of that constant."""
    runs = base, near, _ = [shapes_of(with_constants(source, {name: size + step})) for step in (0, 1, 7)]
    if near.settings != base.settings:
        raise MutkernError(f"{name} is an argument of the model, so it can have only one value")
    if not base.outputs:
        raise MutkernError(f"the shapes depend on the values of a tensor, so give {name} one value")
    for own, *shapes in zip(axes, *([*run.inputs, *run.outputs] for run in runs), strict=True):
        for axis, (here, next_one, later) in enumerate(zip(*shapes, strict=True)):
            slope = next_one - here
            if later - here != 7 * slope or (slope and not own[axis].isdigit()):
                raise MutkernError(f"the shapes are not linear in {name}, so give it one value")
            if slope:
                offset = here - slope * size
                own[axis] = f"{slope}*" * (slope != 1) + name + f"{offset:+d}" * bool(offset)
