"""Special values, which mean something other than a number: infinities, NaN and a padding index."""

import contextlib
from collections.abc import Mapping

import torch

from mutkern.corpus.domain import Tensor
from mutkern.corpus.sizes import evaluate
from mutkern.corpus.values import Custom, Integers
from mutkern.errors import MutkernError
from mutkern.witness.reference import non_finite_kinds


def special_values(spec: Tensor, x: torch.Tensor) -> set[str]:
    """Returns the infinities, the NaN or the padding index that an input holds."""
    padding = spec.values.padding if isinstance(spec.values, Integers) else None
    return {str(padding)} if padding is not None and (x == padding).any() else non_finite_kinds([x])


def legal_special_values(spec: Tensor) -> set[str]:
    if isinstance(spec.values, Integers):
        return set() if spec.values.padding is None else {str(spec.values.padding)}
    if isinstance(spec.values, Custom):  # it has no other declaration than what its function makes
        amplitudes = torch.linspace(-1, 1, 4097, dtype=torch.float64, device="cpu")
        with contextlib.suppress(MutkernError):  # it may need its input's shape
            made = spec.values.realise(amplitudes.numpy(), spec.dtype, {})
            return non_finite_kinds([made]) | {*map(repr, spec.non_finite)}
    return {*map(repr, spec.non_finite)}


def without_special_values(spec: Tensor, x: torch.Tensor, dims: Mapping[str, int]) -> torch.Tensor:
    """Returns a copy in which an ordinary legal value stands for each special one."""
    if not isinstance(legal := spec.values, Integers):
        assert legal is not None
        wide = x.double()
        ordinary = legal.realise(torch.full_like(wide, 0.25).numpy(), spec.dtype, dims).double()
        return spec.structured(wide.where(wide.isfinite(), ordinary).to(spec.dtype))
    low, rows = evaluate(legal.low, dims), x.reshape(-1, x.shape[-1] if x.ndim else 1).clone()
    for row in rows:
        unused = torch.arange(low, low + len(row), dtype=x.dtype)
        padded = row == legal.padding
        row[padded] = unused[~torch.isin(unused, row)][: int(padded.sum())] if legal.distinct else low
    return rows.reshape(x.shape)
