"""Finds by experiment how a KernelBench problem's shapes depend on its constants, and makes them smaller."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from mutkern.device.runner import as_tuple
from mutkern.errors import MutkernError
from mutkern.imported.constants import constants, with_constants
from mutkern.imported.kernelbench_runtime import build_model, execute_problem, seeded


@dataclass(frozen=True)
class Sample:
    """One run of a problem's model. On the meta device it gives the shapes without allocating memory."""

    settings: str
    model: torch.nn.Module
    arguments: list[Any]
    outputs: tuple[torch.Tensor, ...]

    @classmethod
    def of(cls, source: str, device: str = "meta") -> Sample:
        with torch.device(device), torch.no_grad(), seeded():
            problem = execute_problem(source)
            model = build_model(problem["Model"], problem["get_init_inputs"])
            arguments, outputs = list(problem["get_inputs"]()), tuple[torch.Tensor, ...]()
            try:
                copies = (x.clone() if isinstance(x, torch.Tensor) else x for x in arguments)
                outputs = as_tuple(model(*copies))
            except (RuntimeError, NotImplementedError) as error:
                if device != "meta" or "meta" not in str(error).lower():  # meta tensors have no values
                    raise
            return cls(repr(problem["get_init_inputs"]()), model, arguments, outputs)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [x for x in (*self.arguments, *self.outputs) if isinstance(x, torch.Tensor)]

    @property
    def elements(self) -> int:
        return sum(x.numel() for x in (*self.tensors, *self.model.parameters()))

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(x.shape) for x in self.tensors]


def _try_sizes(source: str, sizes: Mapping[str, int]) -> Sample | None:
    with contextlib.suppress(Exception):
        sample = Sample.of(with_constants(source, sizes))
        return sample if all(x.numel() for x in sample.tensors) else None
    return None


def scaled_down(source: str, given: Mapping[str, int], max_elements: int) -> dict[str, int]:
    """Returns smaller constants, with which the tensors have at most `max_elements` if that is possible.

    Each step halves the largest constant that the model allows to change.
    """
    sizes = {**constants(source), **given}
    elements = Sample.of(with_constants(source, sizes)).elements
    while elements > max_elements:
        free = sorted((n for n in sizes if n not in given and sizes[n] > 1), key=lambda n: -sizes[n])
        # Constants that are equal may have to stay equal.
        groups = (group for name in free for group in ([name], [n for n in free if sizes[n] == sizes[name]]))
        for group in groups:
            halved = sizes | {name: sizes[name] // 2 for name in group}
            if (sample := _try_sizes(source, halved)) and sample.elements < elements:
                sizes, elements = halved, sample.elements
                break
        else:
            break
    return sizes


def describe_shapes(source: str, asked: Mapping[str, tuple[int, int]]) -> tuple[dict[str, Any], list[str]]:
    """Returns the problem's dimensions, and the shape of each input and output in terms of them."""
    base, sizes = Sample.of(source, "cpu"), constants(source)
    axes = [[str(size) for size in shape] for shape in base.shapes]
    inputs, dims = len(base.tensors) - len(base.outputs), {}
    for name, size in sizes.items():
        low, high = asked.get(name, (size, size))
        if low < high:
            _express_axes_by(source, name, size, base, axes)
            dims[name] = (low, high)
        elif doubled := _try_sizes(source, {name: 2 * size}):
            for formulas, shape in zip(axes[:inputs], doubled.shapes, strict=False):
                for axis, other in enumerate(shape[: len(formulas)]):
                    if formulas[axis] == str(size) and other == 2 * size:
                        formulas[axis], dims[name] = name, (size, size)
    if not dims:  # a problem needs at least one dimension
        first = next(formulas for formulas in axes if formulas)
        dims["size"], first[0] = (int(first[0]),) * 2, "size"
    return dims, [" ".join(formulas) for formulas in axes]


def _express_axes_by(source: str, name: str, size: int, base: Sample, axes: list[list[str]]) -> None:
    """Rewrites each axis that changes with a constant as a linear formula of that constant."""
    near, far = (Sample.of(with_constants(source, {name: size + step}), "cpu") for step in (1, 7))
    if near.settings != base.settings:
        raise MutkernError(f"{name} is an argument of the model, so it can have only one value")
    for formulas, *shapes in zip(axes, base.shapes, near.shapes, far.shapes, strict=True):
        for axis, (here, next_one, later) in enumerate(zip(*shapes, strict=True)):
            slope = next_one - here
            if later - here != 7 * slope or (slope and not formulas[axis].isdigit()):
                raise MutkernError(f"the shapes are not linear in {name}, so give it one value")
            if slope:
                offset = here - slope * size
                formulas[axis] = f"{slope}*" * (slope != 1) + name + f"{offset:+d}" * bool(offset)
