"""Compares outputs with the float64 reference. The limits follow from the precision policy and the input."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from mutkern.corpus.domain import Tensor
from mutkern.corpus.problem import Problem
from mutkern.suite.template import as_tuple, require
from mutkern.witness.measure import ERROR_NAMES, MEASURES, Errors, errors, floors, is_exact, relative_errors
from mutkern.witness.reference import comparable, jittered, widened

# Rounding errors in the working precision add up in long sums and recurrences, by an amount that depends on
# the algorithm. A value is rounded to a low precision only a few times, since sums are kept in float32.
WORKING_MARGIN, LOW_PRECISION_MARGIN = 128.0, 8.0
_JITTERS = 2


def assert_accurate(problem: Problem, inputs: Sequence[torch.Tensor], result: Any) -> None:
    """Raises AssertionError unless `result` is what the problem's kernel may return for these inputs.

    Raises ValueError for inputs on which the reference is not finite, or does not fit the outputs' dtypes.
    """
    wide, outputs, specs = widened(list(inputs)), as_tuple(result), problem.outputs
    if (exact := reference_outputs(problem, wide)) is None:
        raise ValueError(f"the reference of {problem.name} has no finite answer for these inputs")
    require(len(outputs) == len(specs), f"it must return {', '.join(specs)}")
    for number, ((name, spec), output) in enumerate(zip(specs.items(), outputs, strict=True)):
        shape = tuple(exact[number].shape)
        form = (output.shape, output.dtype) if isinstance(output, torch.Tensor) else None
        require(form == (shape, spec.dtype), f"{name} must be {spec.dtype} of shape {shape}")
        require(output.double().isfinite().all(), f"{name} is not finite, or partly unwritten")
        wanted = _compared(spec, exact[number], wide)
        try:
            found = errors(spec, problem.precision, comparable(spec, output.detach().cpu(), wide), wanted)
        except ValueError as invalid:
            raise AssertionError(f"{name}: {invalid}") from None
        limits = tuple(LOW_PRECISION_MARGIN * floor for floor in floors(spec, problem.precision))
        # The other limits need more runs of the reference, so they are computed only if this one fails.
        if not is_exact(spec) and any(error > limit for error, limit in zip(found, limits, strict=True)):
            limits = tuple(map(max, limits, *_allowances(problem, wide, number, wanted)))
        for kind, error, limit in zip(ERROR_NAMES, found, limits, strict=True):
            require(error <= limit, f"{name} of shape {shape}: {kind} error {error:.1e}, limit {limit:.1e}")


def reference_outputs(problem: Problem, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...] | None:
    """Returns the outputs of the reference, or None if one is not finite in its declared dtype."""
    if problem.reference is None:
        raise ValueError(f"{problem.name} has no reference to compare with")
    outputs = as_tuple(problem.reference(*(x.clone() for x in inputs)))
    for spec, y in zip(problem.outputs.values(), outputs, strict=True):
        most = torch.finfo(spec.dtype).max if spec.dtype.is_floating_point else math.inf
        if not (y.double().isfinite() & (y.double().abs() <= most * (1 + 1e-6))).all():
            return None
    return outputs


def _compared(spec: Tensor, answer: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
    return comparable(spec, answer.to(spec.dtype if spec.compare_by else torch.float64), inputs)


def _allowances(
    problem: Problem, inputs: list[torch.Tensor], number: int, wanted: torch.Tensor
) -> list[Errors]:
    """Returns limits for one output, from how far it moves when the inputs or the reference are rounded."""
    spec, policy = list(problem.outputs.values())[number], problem.precision.epsilon
    working = min(policy, torch.finfo(torch.float32).eps)
    generator = torch.Generator().manual_seed(0)
    roundings = [(WORKING_MARGIN, working)] + [(LOW_PRECISION_MARGIN, policy)] * (policy > working)
    near = [(margin, jittered(inputs, eps, generator)) for margin, eps in roundings for _ in range(_JITTERS)]
    if problem.precision.arithmetic != "float64":
        near.append((LOW_PRECISION_MARGIN, [x.float() if x.is_floating_point() else x for x in inputs]))
    found: list[Errors] = [(WORKING_MARGIN * working,) * MEASURES]
    for margin, others in near:
        try:
            moved = reference_outputs(problem, others)
        except RuntimeError:  # a reference need not work in float32
            continue
        if moved is not None:
            other = _compared(spec, moved[number], inputs)
            norm, largest, bias = relative_errors(other, wanted, torch.float64, forgive_rounding=False)
            found.append((margin * norm, margin * largest, margin * max(bias, norm / other.numel() ** 0.5)))
    return found
