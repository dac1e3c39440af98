"""Compares outputs with the float64 reference. The limits follow from the precision policy and the input."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from mutkern.audit.arrays import form_of
from mutkern.corpus.calling import as_tuple
from mutkern.corpus.domain import Tensor
from mutkern.corpus.forms import Form
from mutkern.corpus.problem import Problem
from mutkern.suite.template import require
from mutkern.witness.measure import ERROR_NAMES, MEASURES, Errors, errors, floors, is_exact, relative_errors
from mutkern.witness.observe import not_finite
from mutkern.witness.reference import comparable, is_answer, jittered, widened

# Rounding errors in the working precision add up in long sums and recurrences, by an amount that depends on
# the algorithm. A value is rounded to a low precision only a few times, since sums are kept in float32.
WORKING_MARGIN, LOW_PRECISION_MARGIN = 128.0, 8.0
_JITTERS = 2


def assert_accurate(problem: Problem, inputs: Sequence[Any], result: Any) -> None:
    """Raises AssertionError unless `result` is what the problem's kernel may return for these inputs.

    `inputs` are as they were before the call, followed by any arguments. `result` must include the inputs
    that were updated, as that of `guarded` does. Raises ValueError if the reference has no answer for them.
    """
    problem, tensors = split_call(problem, inputs)
    wide, specs = widened(tensors), problem.outputs
    outputs = [y for y in as_tuple(result) if y is not None or problem.is_plain]
    if (exact := reference_outputs(problem, wide)) is None:
        raise ValueError(f"the reference of {problem.name} has no finite answer for these inputs")
    require(len(outputs) == len(specs), f"it must return {', '.join(specs)}")
    for number, ((name, spec), output) in enumerate(zip(specs.items(), outputs, strict=True)):
        shape = tuple(exact[number].shape)
        form = (output.shape, output.dtype) if isinstance(output, torch.Tensor) else None
        require(form == (shape, spec.dtype), f"{name} must be {spec.dtype} of shape {shape}")
        wanted, output = _compared(spec, exact[number], wide), output.detach().cpu()
        require(not not_finite(spec, output, wanted).any(), f"{name} is not finite, or partly unwritten")
        try:
            found = errors(spec, problem.precision, comparable(spec, output, wide), wanted)
        except ValueError as invalid:
            raise AssertionError(f"{name}: {invalid}") from None
        limits = tuple(LOW_PRECISION_MARGIN * floor for floor in floors(spec, problem.precision))
        # The other limits need more runs of the reference, so they are computed only if this one fails.
        if not is_exact(spec) and any(error > limit for error, limit in zip(found, limits, strict=True)):
            limits = tuple(map(max, limits, *_allowances(problem, wide, number, wanted)))
        for kind, error, limit in zip(ERROR_NAMES, found, limits, strict=True):
            require(error <= limit, f"{name} of shape {shape}: {kind} error {error:.1e}, limit {limit:.1e}")


def split_call(problem: Problem, inputs: Sequence[Any]) -> tuple[Form, list[torch.Tensor]]:
    """Returns the form and the tensors of a call, given all that the kernel takes."""
    if (form := problem.form()) is problem or not problem.choices:
        return form, list(inputs)
    if len(inputs) != len(names := [*problem.inputs, *problem.arguments]):
        raise ValueError(f"{problem.name} takes {', '.join(names)}")
    form = form_of(problem, named := dict(zip(names, inputs, strict=True)))
    return form, [named[name] for name in form.inputs]


def reference_outputs(problem: Problem, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...] | None:
    """Returns the outputs of a form's reference, or None if one overflows or is NaN where it may not be."""
    if problem.reference is None:
        raise ValueError(f"{problem.name} has no reference to compare with")
    outputs = as_tuple(problem.reference(*(x.clone() for x in inputs)))
    for spec, y in zip(problem.outputs.values(), outputs, strict=True):
        most = torch.finfo(spec.dtype).max if spec.dtype.is_floating_point else math.inf
        sizes = y.double().nan_to_num(0.0, 0.0, 0.0).abs()
        if not (is_answer(spec, y, inputs) and (sizes <= most * (1 + 1e-6)).all()):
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
    near = [
        (margin, jittered(problem, inputs, eps, generator))
        for margin, eps in roundings
        for _ in range(_JITTERS)
    ]
    if problem.precision.arithmetic != "float64":
        near.append((LOW_PRECISION_MARGIN, [x.float() if x.is_floating_point() else x for x in inputs]))
    found: list[Errors] = [(WORKING_MARGIN * working,) * MEASURES]
    for margin, others in near:
        try:
            moved = reference_outputs(problem, others)
        except RuntimeError:  # a reference need not work in float32
            continue
        if moved is not None and moved[number].numel():
            other = _compared(spec, moved[number], inputs)
            norm, largest, bias = relative_errors(other, wanted, torch.float64, forgive_rounding=False)
            if math.isfinite(norm):
                found.append(
                    (margin * norm, margin * largest, margin * max(bias, norm / other.numel() ** 0.5))
                )
    return found
