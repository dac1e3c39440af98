"""Declares one KernelBench problem at one size: its legal inputs, its outputs, and how its model behaves."""

import contextlib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from mutkern.errors import MutkernError
from mutkern.imported import kernelbench_problem as kb
from mutkern.imported.constants import constants, with_constants
from mutkern.imported.declaration import Declaration, TensorSpec, identifier
from mutkern.imported.kernelbench_inputs import RANGE_FACTOR, legal_values
from mutkern.imported.kernelbench_runtime import Reference, initial_model
from mutkern.imported.kernelbench_shapes import formulas
from mutkern.imported.kernelbench_sizes import Sizes
from mutkern.imported.kernelbench_weights import Pairing
from mutkern.imported.settings import Imported, given_range, size_ranges
from mutkern.private_api import ConvolutionModule, times_written
from mutkern.words import listed


@dataclass
class Fit:
    """The sizes and weights with which a solution works."""

    sizes: Sizes
    pairing: Pairing = field(default_factory=Pairing)
    runs_on: str = "cpu"  # the device of the reference


class RandomModel(MutkernError):
    """A model has no one right answer."""


def asked_sizes(source: str, settings: Imported) -> dict[str, tuple[int, int]]:
    return {name: ends for name, ends in size_ranges(settings).items() if name in constants(source)}


def copied_constants(solution: str, problem: str) -> set[str]:
    """A solution may carry a copy of the problem's constants, which must change with them."""
    stated = constants(problem)
    return {name for name, value in constants(solution).items() if stated.get(name) == value}


def with_sizes(solution: str, problem: str, sizes: Mapping[str, int]) -> str:
    return with_constants(solution, {name: sizes[name] for name in copied_constants(solution, problem)})


def origin_of(source: str, builds_on: str, runs_on: str) -> dict[str, Any]:
    """What the runtime needs to know of a problem, before anything is known of its model's behaviour."""
    with kb.on_device("meta"):
        arguments = kb.draw_inputs(kb.execute_problem(source), device="meta")
    # Arguments that are not tensors stay as they are.
    template = [None if isinstance(x, torch.Tensor) else [x] for x in arguments]
    behaviour: dict[str, Any] = {"varied": [], "overwritten": [], "keeps_state": False}
    return {"source": source, "template": template, "builds_on": builds_on, "runs_on": runs_on, **behaviour}


def observe_model(origin: dict[str, Any], inputs: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Adds to `origin` how the model behaves. Returns its outputs, in float32."""
    reference = Reference(origin | {"keeps_state": True})

    def run(model: Any, seed: int) -> tuple[torch.Tensor, ...]:
        own = [x.to(reference.device, copy=True) for x in inputs]
        before = [*map(times_written, own)]
        with kb.seeded(seed, reference.device):
            outputs = reference.run(model, own)
        origin["overwritten"] = [i for i, x in enumerate(own) if times_written(x) != before[i]]
        return outputs

    def agree(first: tuple[torch.Tensor, ...], second: tuple[torch.Tensor, ...]) -> bool:
        pairs = (
            (a.double().nan_to_num(), b.double().nan_to_num()) for a, b in zip(first, second, strict=True)
        )
        return all(float((a - b).abs().max()) <= 1e-4 * float(a.abs().max()) + 1e-6 for a, b in pairs)

    outputs = run(model := reference.model(torch.float32), 0)
    if not all(isinstance(y, torch.Tensor) for y in outputs):
        raise MutkernError("Model must return a tensor, or a tuple of tensors")
    if not agree(outputs, run(model, 1)):
        origin["keeps_state"] = True
        if not agree(outputs, run(reference.model(torch.float32), 1)):
            raise RandomModel(
                "the output of Model is random, as it is with dropout, so no answer is the right one"
            )
    return outputs


def declare(name: str, stated: str, fit: Fit, settings: Imported, builds_on: str = "cpu") -> Declaration:
    """Declares a problem, whose source is `stated`, without any solution."""
    source, published = with_constants(stated, fit.sizes), constants(stated)
    origin = origin_of(source, builds_on, fit.runs_on) | {"varied": fit.pairing.varied_in_model}
    declared = Declaration(identifier(name), "kernelbench", origin, max_elements=settings.max_elements)
    with kb.on_device("cpu"):
        inputs = kb.tensors_in(kb.draw_inputs(kb.execute_problem(source)))
    outputs = observe_model(origin, inputs)
    shapes = [tuple(x.shape) for x in (*inputs, *outputs)]
    declared.dims, axes = formulas(source, shapes, asked_sizes(stated, settings))
    if changes := [f"{c} {published[c]} -> {size}" for c, size in fit.sizes.items() if size != published[c]]:
        declared.assumptions.append(f"sizes are changed ({', '.join(changes)}), which can change a verdict")
    _declare_inputs(declared, inputs, axes, settings)
    for i, (output, shape) in enumerate(zip(outputs, axes[len(inputs) :], strict=True)):
        dtype = "float32" if output.is_floating_point() else str(output.dtype).removeprefix("torch.")
        declared.outputs[f"output{i or ''}"] = TensorSpec(shape, dtype)
    if varied := fit.pairing.varied_in_model:
        names = varied if len(varied) <= 4 else [*varied[:3], f"{len(varied) - 3} more"]
        declared.assumptions.append(f"the parameters {listed(names)} may have other values than their first")
    return declared


def convolves(origin: Mapping[str, Any]) -> bool:
    modules = initial_model(origin["source"], origin["builds_on"]).modules()
    return any(isinstance(module, ConvolutionModule) for module in modules)


def input_names(origin: Mapping[str, Any]) -> list[str]:
    forward = initial_model(origin["source"], origin["builds_on"]).forward
    names = [*inspect.signature(forward).parameters]
    names += [f"input{i}" for i in range(len(names), len(origin["template"]))]
    return [name for name, fixed in zip(names, origin["template"], strict=False) if fixed is None]


def _declare_inputs(
    declared: Declaration, inputs: list[torch.Tensor], axes: list[str], settings: Imported
) -> None:
    specs = legal_values(declared.origin["source"], True)
    if not _takes_both_signs(declared.origin, inputs, specs):
        specs = legal_values(declared.origin["source"], False)
    is_fixed = all(low == high for low, high in declared.dims.values())
    for name, x, spec, shape in zip(input_names(declared.origin), inputs, specs, axes, strict=False):
        is_made = spec.kind == "made"
        if (
            ends := settings.ranges.get(name)
            if is_made
            else given_range(settings, name, x.is_floating_point())
        ):
            spec = spec._replace(kind="range" if x.is_floating_point() else "integers", values=ends)
        elif is_made and not all(map(str.isdigit, shape.split())) and not is_fixed:
            sizes = (declared.dims.get(axis, (0, 0)) for axis in shape.split() if not axis.isdigit())
            if any(not low == high > 0 for low, high in sizes):
                spec = _without_structure(declared, name, spec, x)
        declared.inputs[name] = spec._replace(shape=shape)
    sizes_text = "only these sizes" if is_fixed else "the sizes given"
    values = listed([*declared.describe_values()])
    declared.assumptions.append(f"legal inputs are contiguous, of {sizes_text}, with {values}")


def _without_structure(declared: Declaration, name: str, spec: TensorSpec, x: torch.Tensor) -> TensorSpec:
    """`get_inputs` makes only one size, so with a range of sizes just the range of its values is known."""
    declared.assumptions.append(
        f"{name} has a range of sizes, and so not the structure that get_inputs gives it"
    )
    return spec._replace(
        kind="range" if x.is_floating_point() else "integers", values=[float(x.min()), float(x.max())]
    )


def _takes_both_signs(origin: Mapping[str, Any], inputs: list[torch.Tensor], specs: list[TensorSpec]) -> bool:
    """Negative inputs are not legal if the model then fails, or gives NaN as a logarithm does."""
    lows = [
        spec.values[0] if spec.kind == "range" else spec.values[2] if spec.kind == "made" else 0
        for spec in specs
    ]
    pairs = zip(inputs, lows, strict=True)
    negated = [x * -RANGE_FACTOR if x.is_floating_point() and low < 0 else x.clone() for x, low in pairs]
    # On a GPU, an operator that checks its values would destroy the context.
    is_checked = any(word in origin["source"] for word in ("BCELoss", "binary_cross_entropy(", "multinomial"))
    with contextlib.suppress(Exception):
        reference = Reference(origin)
        outputs = () if is_checked else reference.run(reference.model(torch.float32), negated)
        return not is_checked and not any(y.isnan().any() for y in outputs)
    return False
