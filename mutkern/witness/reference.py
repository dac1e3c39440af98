"""What the outputs should be, according to the problem's float64 reference."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from mutkern.corpus import parameters
from mutkern.corpus.domain import Tensor
from mutkern.corpus.loader import PROBLEM_FILE, LoadedProblem
from mutkern.corpus.problem import Problem
from mutkern.corpus.recipe import Recipe
from mutkern.device.runner import as_tuple
from mutkern.errors import MutkernError, describe


def describe_dims(recipe: Recipe) -> str:
    return ", ".join(f"{name}={size}" for name, size in (*recipe.dims, *recipe.choices))


def expected_outputs(
    loaded: LoadedProblem,
    recipe: Recipe,
    tensors: list[torch.Tensor],
    jitter: float = 0.0,
    within: contextlib.AbstractContextManager[Any] | None = None,
) -> list[torch.Tensor] | None:
    """The reference in float64, after any `compare_by`, or None if it does not fit the outputs' types.

    `jitter` first moves each input element by up to that share of itself. It runs `within` a context.
    """
    problem, path = loaded.problem.form(recipe.choices), loaded.folder / PROBLEM_FILE
    assert problem.reference is not None, "a worker's problem has a stand-in"
    inputs = widened(tensors)
    if jitter:
        inputs = jittered(problem, inputs, jitter, torch.Generator().manual_seed(0))
    try:
        with parameters.using(recipe.parameters), within or contextlib.nullcontext():
            outputs = as_tuple(problem.reference(*(x.clone() for x in inputs)))
    except Exception as error:
        raise MutkernError(
            f"{describe(error, path)} (in the reference, with {describe_dims(recipe)})"
        ) from None
    if len(outputs) != len(problem.outputs) or not all(isinstance(x, torch.Tensor) for x in outputs):
        raise MutkernError(f"{path}: the reference must return the tensors {', '.join(problem.outputs)}")
    fits = True
    for (name, spec), output in zip(problem.outputs.items(), outputs, strict=True):
        if output.shape != (shape := spec.sizes(dict(recipe.dims))):
            raise MutkernError(f"{path}: the reference's {name} has shape {tuple(output.shape)}, not {shape}")
        if (spec.dtype.is_floating_point or spec.quantised) and output.dtype != torch.float64:
            raise MutkernError(
                f"{path}: the reference must compute in float64, but its {name} is {output.dtype}"
            )
        fits &= _fits(spec, output) if is_answer(spec, output, inputs) else False
    if not fits:
        return None
    try:
        return [
            comparable(spec, output.detach().to(spec.dtype if spec.compare_by else torch.float64), inputs)
            for spec, output in zip(problem.outputs.values(), outputs, strict=True)
        ]
    except Exception as error:
        raise MutkernError(
            f"{describe(error, path)} (in compare_by, on the reference's own output)"
        ) from None


def non_finite_kinds(tensors: Iterable[torch.Tensor]) -> set[str]:
    """Returns which of "inf", "-inf" and "nan" these tensors hold."""
    wide = [x if x.itemsize > 1 else x.float() for x in tensors if x.is_floating_point()]
    tests = {"inf": torch.isposinf, "-inf": torch.isneginf, "nan": torch.isnan}
    broken = [x for x in wide if not x.isfinite().all()]
    return {kind for kind, test in tests.items() if any(test(x).any() for x in broken)}


def undeclared_kinds(spec: Tensor, output: torch.Tensor) -> set[str]:
    return non_finite_kinds([output]) - {*map(repr, spec.non_finite)}


def is_answer(spec: Tensor, output: torch.Tensor, inputs: Sequence[torch.Tensor]) -> bool:
    """Tells whether each infinity or NaN of the reference is declared, or is passed on from the inputs."""
    kinds = undeclared_kinds(spec, output)
    return not kinds or (spec.dtype.is_floating_point and kinds <= non_finite_kinds(inputs))


def _fits(spec: Tensor, output: torch.Tensor) -> bool:
    if spec.dtype.is_floating_point:
        format = torch.finfo(spec.dtype)  # a cast would not tell: to 8 bits, it may saturate
        return bool((output.nan_to_num(0.0, 0.0, 0.0).abs() / format.max <= 1 + format.eps / 4).all())
    whole = output.round() if spec.quantised else output
    return bool((whole.to(spec.dtype).double() == whole).all())


def widened(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return [(x.double() if x.is_floating_point() else x).contiguous().cpu() for x in inputs]


def jittered(
    problem: Problem, inputs: list[torch.Tensor], share: float, generator: torch.Generator
) -> list[torch.Tensor]:
    shifts = (2 * torch.rand(x.shape, generator=generator, dtype=torch.float64) - 1 for x in inputs)
    triples = zip(problem.inputs.values(), inputs, shifts, strict=True)
    return [t.structured(x * (1 + share * s)) if x.is_floating_point() else x for t, x, s in triples]


def comparable(spec: Tensor, output: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
    return spec.compare_by(output, *inputs).double() if spec.compare_by else output
