"""What a checker's inputs reached, against what is legal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any

import torch

from mutkern.audit.recording import dims_of
from mutkern.corpus.domain import Tensor
from mutkern.corpus.problem import Problem
from mutkern.corpus.sizes import evaluate
from mutkern.corpus.values import Integers, Offsets, Range, UnitRows


@dataclass
class Reach:
    """Of one tensor. The values are the finite ones."""

    low: float = torch.inf
    high: float = -torch.inf
    strided: bool = False
    outside: str = ""  # the first way in which it left the legal domain


@dataclass
class Coverage:
    sizes: dict[str, set[int]] = field(default_factory=dict)
    tensors: dict[str, Reach] = field(default_factory=dict)

    def add_call(self, problem: Problem, inputs: Sequence[torch.Tensor]) -> None:
        with torch._C.DisableTorchFunction():
            dims = dims_of(problem, inputs)
            tensors = {
                n: _reach(spec, x, dims) for (n, spec), x in zip(problem.inputs.items(), inputs, strict=True)
            }
        self.merge(Coverage({name: {size} for name, size in dims.items()}, tensors))

    def to_json(self) -> list[Any]:
        sizes = {name: sorted(own) for name, own in self.sizes.items()}
        return [sizes, {name: astuple(reach) for name, reach in self.tensors.items()}]

    @classmethod
    def from_json(cls, data: list[Any]) -> Coverage:
        sizes, tensors = data
        return cls({n: set(own) for n, own in sizes.items()}, {n: Reach(*own) for n, own in tensors.items()})

    def merge(self, other: Coverage) -> None:
        for name, sizes in other.sizes.items():
            self.sizes.setdefault(name, set()).update(sizes)
        for name, new in other.tensors.items():
            old = self.tensors.get(name, Reach())
            self.tensors[name] = Reach(
                min(old.low, new.low),
                max(old.high, new.high),
                old.strided or new.strided,
                old.outside or new.outside,
            )


def _reach(spec: Tensor, x: torch.Tensor, dims: Mapping[str, int]) -> Reach:
    if not x.numel():
        return Reach()
    values = (
        x.float() if x.is_floating_point() and x.itemsize < 4 else x.long() if x.dtype == torch.bool else x
    )
    finite = values if (is_finite := bool(values.isfinite().all())) else values[values.isfinite()]
    reach = Reach(strided=not x.is_contiguous())
    if finite.numel():
        reach.low, reach.high = float(finite.min()), float(finite.max())
    if not is_finite:
        reach.outside = "has NaN or infinite values"
    elif reach.strided and spec.contiguous:
        reach.outside = "is not contiguous"
    else:
        reach.outside = _illegal_values(spec, values, reach, dims)
    return reach


def _illegal_values(spec: Tensor, x: torch.Tensor, reach: Reach, dims: Mapping[str, int]) -> str:
    legal = spec.values
    rounding = torch.finfo(spec.dtype).eps if spec.dtype.is_floating_point else 0.0
    if isinstance(legal, Range):
        if reach.low < legal.low - rounding * abs(legal.low):
            return f"goes down to {reach.low:.3g}, below {legal.low:g}"
        if reach.high > legal.high + rounding * abs(legal.high):
            return f"goes up to {reach.high:.3g}, above {legal.high:g}"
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
