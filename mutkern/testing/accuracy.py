"""Compares with the float64 reference, within limits that follow from the policy and the input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from mutkern.corpus.domain import Tensor
from mutkern.corpus.problem import Problem
from mutkern.device.runner import as_tuple
from mutkern.suite.template import require
from mutkern.witness.measure import ERROR_NAMES, MEASURES, Errors, errors, floors, relative_errors
from mutkern.witness.reference import comparable, jittered, widened

# Roundings in the working precision pile up in long sums and recurrences, by an amount that depends on
# the algorithm. Narrow formats are rounded to only a few times, since sums are kept in float32.
WORKING_MARGIN, NARROW_MARGIN = 128.0, 8.0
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
        is_right_kind = isinstance(output, torch.Tensor) and (output.shape, output.dtype) == (
            shape,
            spec.dtype,
        )
        require(is_right_kind, f"{name} must be {spec.dtype} of shape {shape}")
        require(output.double().isfinite().all(), f"{name} is not finite, or partly unwritten")
        wanted = _compared(spec, exact[number], wide)
        try:
            found = errors(spec, problem.precision, comparable(spec, output.detach().cpu(), wide), wanted)
        except ValueError as invalid:
            raise AssertionError(f"{name}: {invalid}") from None
        limits = tuple(NARROW_MARGIN * floor for floor in floors(spec, problem.precision))
        # Only a close case is worth more runs of the reference.
        if _is_real(spec) and any(error > limit for error, limit in zip(found, limits, strict=True)):
            limits = tuple(map(max, limits, *_allowances(problem, wide, number, wanted)))
        for kind, error, limit in zip(ERROR_NAMES, found, limits, strict=True):
            require(error <= limit, f"{name} of shape {shape}: {kind} error {error:.1e}, limit {limit:.1e}")


def reference_outputs(problem: Problem, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...] | None:
    """The reference's outputs, unless one is not finite in its dtype."""
    if problem.reference is None:
        raise ValueError(f"{problem.name} has no reference to compare with")
    outputs = as_tuple(problem.reference(*(x.clone() for x in inputs)))
    for spec, y in zip(problem.outputs.values(), outputs, strict=True):
        most = torch.finfo(spec.dtype).max if spec.dtype.is_floating_point else math.inf
        if not (y.double().isfinite() & (y.double().abs() <= most * (1 + 1e-6))).all():
            return None
    return outputs


def _is_real(spec: Tensor) -> bool:
    return spec.dtype.is_floating_point or spec.quantised or spec.compare_by is not None


def _compared(spec: Tensor, answer: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
    return comparable(spec, answer.to(spec.dtype if spec.compare_by else torch.float64), inputs)


def _allowances(
    problem: Problem, inputs: list[torch.Tensor], number: int, wanted: torch.Tensor
) -> list[Errors]:
    """Multiples of how far one output moves when the inputs, or the reference's own steps, are rounded."""
    spec, policy = list(problem.outputs.values())[number], problem.precision.epsilon
    working = min(policy, torch.finfo(torch.float32).eps)
    generator = torch.Generator().manual_seed(0)
    near = [(WORKING_MARGIN, jittered(inputs, working, generator)) for _ in range(_JITTERS)]
    near += [
        (NARROW_MARGIN, jittered(inputs, policy, generator)) for _ in range(_JITTERS) if policy > working
    ]
    if problem.precision.arithmetic != "float64":
        near.append((NARROW_MARGIN, [x.float() if x.is_floating_point() else x for x in inputs]))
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
