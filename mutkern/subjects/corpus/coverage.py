"""Measures the inputs of one call against a problem's legal domain."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from mutkern.audit.coverage import Coverage, Reach
from mutkern.corpus import parameters
from mutkern.corpus.domain import Tensor
from mutkern.corpus.problem import Problem
from mutkern.corpus.sizes import evaluate
from mutkern.corpus.values import Integers, Offsets, Range, UnitRows
from mutkern.subjects.corpus.inputs import dims_of
from mutkern.subjects.corpus.special import legal_special_values, special_values


def coverage_of(problem: Problem, inputs: Sequence[torch.Tensor]) -> Coverage:
    """Measures a call, given its form and that form's tensors."""
    chosen = problem.form().chosen
    dims, pairs = dims_of(problem, inputs), zip(problem.inputs.items(), inputs, strict=True)
    # The legal values of state are those that a sequence may start from, and later calls can go beyond them.
    state = problem.updated if problem.max_calls > 1 else []
    tensors = {
        name: _reach(replace(t, values=None) if name in state else t, x, dims) for (name, t), x in pairs
    }
    sizes, choices = {n: {size} for n, size in dims.items()}, {n: {label} for n, label in chosen}
    if parameters.kinds_of(problem):
        choices[parameters.NAME] = {parameters.current() or parameters.INITIAL}
    is_allowed = problem.allows(dims)
    outside = "" if is_allowed else ", ".join(f"{n}={x}" for n, x in (*dims.items(), *chosen))
    return Coverage(sizes, tensors, choices, outside)


def _reach(spec: Tensor, x: torch.Tensor, dims: Mapping[str, int]) -> Reach:
    if not x.numel():
        return Reach()
    reach, values = Reach.of(x, x), x if x.itemsize >= 4 else x.float()
    if special := special_values(spec, x):
        if not special <= legal_special_values(spec):
            return replace(reach, outside="has NaN or infinite values")
        reach = replace(reach, special=tuple(sorted(special)))
    if reach.strided and spec.contiguous:
        return replace(reach, outside="is not contiguous")
    if reach.low is None or reach.high is None:
        return reach
    if spec.structure:
        return replace(
            reach, outside="" if _has_structure(spec, values) else "lacks its structure or its range"
        )
    return replace(reach, outside=_illegal_values(spec, values, reach.low, reach.high, dims))


def _has_structure(spec: Tensor, x: torch.Tensor) -> bool:
    """A structure may put values outside the range, such as the zeros of a triangular matrix."""
    wide = legal = x.double() if x.is_floating_point() else x
    if isinstance(spec.values, Range):
        legal = wide.clamp(spec.values.low, spec.values.high).to(wide.dtype).where(wide.isfinite(), wide)
    rounding = 4 * torch.finfo(spec.dtype).eps if spec.dtype.is_floating_point else 0.0
    return torch.allclose(spec.structured(legal), wide, rtol=rounding, atol=0, equal_nan=True)


def _illegal_values(spec: Tensor, x: torch.Tensor, least: float, most: float, dims: Mapping[str, int]) -> str:
    legal = spec.values
    rounding = torch.finfo(spec.dtype).eps if spec.dtype.is_floating_point else 0.0
    if isinstance(legal, Range):
        if least < legal.low - rounding * abs(legal.low):
            return f"goes down to {least:.3g}, below {legal.low:g}"
        if most > legal.high + rounding * abs(legal.high):
            return f"goes up to {most:.3g}, above {legal.high:g}"
    elif isinstance(legal, UnitRows):
        lengths = x.norm(dim=-1).flatten()
        if abs((length := float(lengths[(lengths - 1).abs().argmax()])) - 1) > max(4 * rounding, 1e-4):
            return f"has a row of length {length:.3g}, not 1"
    elif isinstance(legal, Integers):
        low, high = evaluate(legal.low, dims), evaluate(legal.high, dims)
        real = torch.ones_like(x, dtype=torch.bool) if legal.padding is None else x != legal.padding
        if (stray := x[real & ((x.long() < low) | (x.long() > high))]).numel():
            return f"holds {int(stray[0])}, outside {low} to {high}"
        if legal.distinct:
            ordered = x.sort(dim=-1)
            if ((ordered.values.diff(dim=-1) == 0) & real.gather(-1, ordered.indices)[..., 1:]).any():
                return "holds a value twice in one row"
    elif isinstance(legal, Offsets):
        total = evaluate(legal.total, dims)
        if (x.diff(dim=-1) < 0).any() or (x[..., 0] != 0).any() or (x[..., -1] != total).any():
            return f"does not rise from 0 to {total}"
    return ""
