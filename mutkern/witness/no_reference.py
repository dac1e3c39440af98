"""Measures errors where there is no reference, so that the original's answer has to serve as one.

That is the case for a library, and for a problem with `reference=None`. The error measure is the usual one,
but the original's answer has been rounded, and has an error of its own that nobody can measure.
"""

import copy
from dataclasses import replace
from typing import Any

import torch

from mutkern.corpus.domain import Tensor
from mutkern.corpus.forms import Form
from mutkern.corpus.loader import LoadedProblem
from mutkern.corpus.problem import Precision, Problem
from mutkern.device.base import Device, RunOptions
from mutkern.device.runner import Runner
from mutkern.errors import MutkernError
from mutkern.witness import measure
from mutkern.witness.measure import Errors

# In float32 and float64, two correct kernels are taken to be at least this many epsilons apart. Each is
# usually within two of the exact result.
_ROUNDINGS = 4


def floors(spec: Tensor, precision: Precision) -> Errors:
    """Returns the smallest noise that is assumed between the original and another correct kernel."""
    if not (spec.dtype.is_floating_point or spec.quantised or spec.compare_by):
        return measure.floors(spec, precision)
    least = _ROUNDINGS * min(precision.epsilon, torch.finfo(torch.float32).eps)
    return tuple(max(floor, least) for floor in measure.floors(spec, precision))


def errors(spec: Tensor, precision: Precision, output: torch.Tensor, original: torch.Tensor) -> Errors:
    """Measures an output against the original's, which is given in float64."""
    if measure.forgives_rounding(spec) and original.numel():
        finite = original.isfinite()
        estimate = _unrounded(original.where(finite, 0.0), output.double().where(finite, 0.0), spec.dtype)
        original = estimate.where(finite, original)
    return measure.errors(spec, precision, output, original)


def _unrounded(original: torch.Tensor, output: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Estimates the original's values from before they were rounded to `dtype`.

    Two correct kernels differ by a whole step wherever a value lies very near the middle of two steps. One
    such element says nothing, but their number does: an error of 5% of a step changes 5% of the elements.
    So each element that differs is moved that close to the middle.
    """
    steps = measure.spacing(dtype, torch.minimum(original.abs(), output.abs()))
    # Exact ties round to an even value, and small values are left by cancellation. The least error changes
    # many of both. Equal values change together, and so count once.
    counts = ((original / steps) % 2 == 1) & (original.abs() >= original.abs().max() / 16)
    values = len(torch.unique(original[counts]))
    changed = len(torch.unique(original[counts & (output != original)]))
    share = min(max(changed**0.5 - 1.5, 0) ** 2 / max(values, 1), 0.5)  # at 3 standard deviations below
    return original + (output - original).sign() * steps * (0.5 - share)


class OriginalAsReference:
    """Stands in for the reference of a problem that has none, by running its first implementation."""

    def __init__(self, loaded: LoadedProblem, device: Device) -> None:
        self._problem, self._runner = loaded.problem, Runner(loaded.originals[0], device)
        self._form: Form | None = None

    def for_form(self, form: Form) -> "OriginalAsReference":
        """Returns the stand-in for one form of a problem that has choices."""
        other = copy.copy(self)
        other._form = form
        return other

    def __call__(self, *inputs: Any, **arguments: Any) -> tuple[torch.Tensor, ...] | torch.Tensor:
        if self._form is None and self._problem.choices:
            raise MutkernError(f"{self._problem.name} has choices, and no reference that could be called")
        form = self._form or self._problem.form()
        pairs = zip(inputs, form.inputs.items(), strict=True)
        narrowed = [x.to(spec.dtype, copy=name in form.updated) for x, (name, spec) in pairs]
        result, _ = self._runner(narrowed, RunOptions(), form)
        results = zip(form.outputs_of(narrowed, result), form.outputs.values(), strict=True)
        outputs = tuple(y.double() if y.is_floating_point() or spec.quantised else y for y, spec in results)
        return outputs if len(outputs) > 1 else outputs[0]


def is_lacking(problem: Problem) -> bool:
    return isinstance(problem.reference, OriginalAsReference)


def with_reference(loaded: LoadedProblem, device: Device) -> LoadedProblem:
    if loaded.problem.reference is not None:
        return loaded
    return replace(loaded, problem=replace(loaded.problem, reference=OriginalAsReference(loaded, device)))
