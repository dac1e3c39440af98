"""An input that is in part a checker's own and in part a witness."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from mutkern.corpus.domain import Tensor
from mutkern.corpus.layouts import lay_out
from mutkern.corpus.recipe import Recipe
from mutkern.corpus.values import Integers, Range, UnitRows
from mutkern.device.arguments import copy_of
from mutkern.subjects.corpus.inputs import RecordedInput

if TYPE_CHECKING:
    from mutkern.corpus.problem import Problem


@dataclass(frozen=True, kw_only=True)
class HybridInput(Recipe):
    """The tensors in `own` have the checker's values at `own_seed`, and others like them at any other."""

    call: RecordedInput
    own: tuple[str, ...]
    own_seed: int = 0
    limits: tuple[str, float, float] | None = None  # a tensor, and what its values are clamped to

    @classmethod
    def of(cls, problem: Problem, call: RecordedInput) -> HybridInput:
        """Makes the input that the checker passed, to be run as the checker ran it."""
        return cls(call.dims, sanitize=False, call=call, own=tuple(problem.inputs))

    def build(self, problem: Problem, gaps: int = 0) -> list[torch.Tensor]:
        exact, dims = self.seed == self.own_seed, dict(self.dims)
        recorded = dict(zip(problem.inputs, self.call.tensors(), strict=True))
        is_all_recorded = len(self.own) == len(recorded) and not self.fills
        if exact and is_all_recorded and self.dims == tuple(sorted(self.call.dims)):
            return [copy_of(x) for x in recorded.values()]
        tensors: list[torch.Tensor] = []
        for (name, spec), values in zip(problem.inputs.items(), super().build(problem, gaps), strict=True):
            fill = self.fill(name)
            if name in self.own:
                generator = torch.Generator().manual_seed(self.seed + len(tensors))
                alike = _alike(spec, recorded[name], dict(self.call.dims), dims, exact, generator)
                values = values if alike is None else alike
            if self.limits and self.limits[0] == name:
                values = values.double().clamp(*self.limits[1:]).to(spec.dtype)
            if name in self.own and fill.layout == "contiguous" and values is recorded[name]:
                tensors.append(copy_of(values))
            else:
                tensors.append(lay_out(values, fill.layout, fill.axis % max(values.ndim, 1), gaps))
        return tensors


def _alike(
    spec: Tensor,
    x: torch.Tensor,
    old: dict[str, int],
    new: dict[str, int],
    exact: bool,
    generator: torch.Generator,
) -> torch.Tensor | None:
    """Values with the character of `x` at other sizes, or None if there is no telling what that would be."""
    shape, legal = spec.sizes(new), spec.values
    same_sizes = all(old[name] == new[name] for name in spec.dims)
    if same_sizes and (exact or not isinstance(legal, Range | UnitRows | Integers)):
        return x
    if isinstance(legal, Integers):
        picks = x.flatten()[torch.randint(x.numel(), shape or (1,), generator=generator)]
        return legal.realise(legal.amplitudes(picks.numpy(), old), spec.dtype, new).reshape(shape)
    if not isinstance(legal, Range | UnitRows):
        return None
    if exact and all(size <= had for size, had in zip(shape, x.shape, strict=True)):
        values = x[tuple(map(slice, shape))].double()
    else:  # between neighbours in order, so that it makes no ties that were not there
        ordered = x.double().flatten().sort().values
        at = torch.rand(shape, generator=generator, dtype=torch.float64) * (len(ordered) - 1)
        values = ordered[at.floor().long()].lerp(ordered[at.ceil().long()], at.frac())
    if isinstance(legal, UnitRows):
        return legal.realise(values.numpy(), spec.dtype, new)
    return values.to(spec.dtype)
