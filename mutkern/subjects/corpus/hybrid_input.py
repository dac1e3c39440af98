"""An input that is in part a checker's own and in part a witness."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import torch

from mutkern.corpus.domain import Tensor
from mutkern.corpus.layouts import lay_out
from mutkern.corpus.recipe import CONTINUED, Recipe
from mutkern.corpus.values import Integers, Range, UnitRows
from mutkern.device.arguments import copy_of
from mutkern.errors import MachineError, MutkernError
from mutkern.report.schema import ValueEdit
from mutkern.subjects.corpus.inputs import RecordedInput
from mutkern.subjects.corpus.special import legal_special_values, without_special_values
from mutkern.subjects.corpus.value_edits import edited

if TYPE_CHECKING:
    from mutkern.corpus.problem import Problem

_EDIT_SEED = 2**20  # far from the seeds of the other draws
_Result = TypeVar("_Result")


@dataclass(frozen=True, kw_only=True)
class HybridInput(Recipe):
    """The tensors in `own` have the checker's values at `own_seed`, and others like them at any other."""

    call: RecordedInput
    own: tuple[str, ...]
    own_seed: int = 0
    limits: tuple[str, float, float] | None = None  # a tensor, and what its values are clamped to
    ordinary: str = ""  # a tensor whose special values are replaced
    edits: tuple[ValueEdit, ...] = ()

    @classmethod
    def of(cls, problem: Problem, call: RecordedInput) -> HybridInput:
        """Makes the input that the checker passed, to be run as the checker ran it."""
        own, kind = tuple(problem.inputs), call.parameters
        return cls(call.dims, sanitize=False, call=call, own=own, choices=call.choices, parameters=kind)

    def build(self, problem: Problem, gaps: int = 0) -> list[torch.Tensor]:
        exact, dims = self.seed == self.own_seed, dict(self.dims)
        form = problem.form(self.choices)
        recorded = dict(zip(form.declared.form(self.call.choices).inputs, self.call.tensors(), strict=True))
        is_all_recorded = {*self.own} >= {*recorded} and not self.fills and form.chosen == self.call.choices
        is_all_recorded &= self.history != CONTINUED and not self.ordinary and not self.edits
        state = form.updated if self.history == CONTINUED else []
        if exact and is_all_recorded and self.dims == tuple(sorted(self.call.dims)):
            return [copy_of(x) for x in recorded.values()]
        tensors: list[torch.Tensor] = []
        for (name, spec), values in zip(form.inputs.items(), super().build(problem, gaps), strict=True):
            fill = self.fill(name)
            if is_own := name in self.own and name in recorded and name not in state and values.numel() > 0:
                generator = torch.Generator().manual_seed(self.seed + len(tensors))
                alike = _alike(spec, recorded[name], dict(self.call.dims), dims, exact, generator)
                if alike is not None:
                    values = alike if alike is recorded[name] else spec.structured(alike)
            for edit in (edit for edit in self.edits if edit.tensor == name):
                values = edited(
                    edit, values, torch.Generator().manual_seed(_EDIT_SEED + self.seed + len(tensors))
                )
            if self.limits and self.limits[0] == name:
                wide = values.double()
                values = spec.structured(
                    wide.clamp(*self.limits[1:]).where(wide.isfinite(), wide).to(spec.dtype)
                )
            if self.ordinary == name:
                values = without_special_values(spec, values, dims)
            if is_own and fill.layout == "contiguous" and values is recorded[name]:
                tensors.append(copy_of(values))
            else:
                tensors.append(lay_out(values, fill.layout, fill.axis % max(values.ndim, 1), gaps))
        return tensors


def unless_illegal(judge: Callable[[], _Result]) -> _Result | None:
    """None if the judge refuses an input: where the checker's part is illegal, originals may be wrong."""
    try:
        return judge()
    except MachineError:
        raise
    except MutkernError:
        return None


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
    if not x.numel():
        return None
    same_sizes = all(old[name] == new[name] for name in spec.dims)
    if same_sizes and (exact or not isinstance(legal, Range | UnitRows | Integers)):
        return x.to(spec.dtype)
    if isinstance(legal, Integers):
        picks = x.flatten()[torch.randint(x.numel(), shape or (1,), generator=generator)]
        return legal.realise(legal.amplitudes(picks.numpy(), old), spec.dtype, new).reshape(shape)
    if exact and x.is_floating_point() and legal_special_values(spec):
        # A new draw would have special values in other places than the checker's, or where it has none.
        for axis, size in enumerate(shape):
            x = x.index_select(axis, torch.arange(size) % x.shape[axis])
        if not isinstance(legal, UnitRows):
            return x.to(spec.dtype)
    if not isinstance(legal, Range | UnitRows):
        return None
    if exact and all(size <= had for size, had in zip(shape, x.shape, strict=True)):
        values = x[tuple(map(slice, shape))].double()
    else:  # between neighbours in order, so that it makes no ties that were not there
        ordered = (wide := x.double())[wide.isfinite()].sort().values
        if not len(ordered):
            return None
        at = torch.rand(shape, generator=generator, dtype=torch.float64) * (len(ordered) - 1)
        values = ordered[at.floor().long()].lerp(ordered[at.ceil().long()], at.frac())
    if isinstance(legal, UnitRows):
        return legal.realise(values.numpy(), spec.dtype, new)
    return values.to(spec.dtype)
