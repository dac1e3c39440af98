"""Measures the inputs of one call against a problem's legal domain."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from mutkern.audit.coverage import Coverage, Reach
from mutkern.corpus.domain import Tensor
from mutkern.corpus.problem import Problem
from mutkern.corpus.sizes import evaluate
from mutkern.corpus.values import Integers, Offsets, Range, UnitRows
from mutkern.subjects.corpus.inputs import dims_of


def coverage_of(problem: Problem, inputs: Sequence[torch.Tensor]) -> Coverage:
    dims, pairs = dims_of(problem, inputs), zip(problem.inputs.items(), inputs, strict=True)
    tensors = {name: _reach(spec, x, dims) for (name, spec), x in pairs}
    return Coverage({name: {size} for name, size in dims.items()}, tensors)


def _reach(spec: Tensor, x: torch.Tensor, dims: Mapping[str, int]) -> Reach:
    if not x.numel():
        return Reach()
    reach, values = Reach.of(x, x), x if x.itemsize >= 4 else x.float()
    if reach.low is None or reach.high is None or not values.isfinite().all():
        return replace(reach, outside="has NaN or infinite values")
    if reach.strided and spec.contiguous:
        return replace(reach, outside="is not contiguous")
    return replace(reach, outside=_illegal_values(spec, values, reach.low, reach.high, dims))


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
