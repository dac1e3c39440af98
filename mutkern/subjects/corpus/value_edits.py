"""Changes to one input's values that are simple enough for a user to make from a sentence."""

from collections.abc import Iterator, Mapping

import torch

from mutkern.corpus.domain import Tensor
from mutkern.corpus.sizes import evaluate
from mutkern.corpus.values import Integers, Range, rounded
from mutkern.model import Place
from mutkern.report.schema import ValueEdit
from mutkern.subjects.corpus.special import legal_special_values


def edited(edit: ValueEdit, values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    low, high, wide = float(edit.low), float(edit.high), values.double()
    new, draw = torch.full_like(wide, low), torch.rand(wide.shape, generator=generator, dtype=torch.float64)
    if edit.low != edit.high:
        new += draw * (high - low) if values.is_floating_point() else (draw * (high - low + 1)).floor()
    index = torch.arange(wide.numel()).view(wide.shape)
    where = {
        Place.ALL: index >= 0,
        Place.EVERY_FOURTH: index % 4 == 0,
        Place.FIRST_ROW: index < (wide.shape[-1] if wide.ndim > 1 else 1),
    }
    return rounded(new.where(where[edit.place], wide), values.dtype)


def constant_axis(x: torch.Tensor) -> int | None:
    """The first axis along which nothing varies, if there is one."""
    wide = x.double()
    return next((i for i, n in enumerate(x.shape) if n > 1 and (wide == wide.narrow(i, 0, 1)).all()), None)


def varied(name: str, spec: Tensor, own: torch.Tensor) -> ValueEdit | None:
    """Random values of about the size of the checker's own."""
    if not isinstance(legal := spec.values, Range) or spec.structure:
        return None
    size = _size(own)
    return _edit(name, spec, Place.ALL, max(legal.low, -size), min(legal.high, size))


def edits_of(name: str, spec: Tensor, own: torch.Tensor, dims: Mapping[str, int]) -> Iterator[ValueEdit]:
    """Yields the edits for a tensor that held `own`, the most natural first. Not all need be legal."""
    if spec.structure:
        return
    if constant_axis(own) is not None and (edit := varied(name, spec, own)):
        yield edit
    for special in sorted(legal_special_values(spec)):
        yield from (ValueEdit(name, place, special, special) for place in Place)
    if isinstance(legal := spec.values, Integers):
        low, high = map(float, (evaluate(legal.low, dims), evaluate(legal.high, dims)))
        ranges, single = [(low, high), (low, low), (high, high)], [low, high]
    elif isinstance(legal, Range):
        low, high, size = legal.low, legal.high, _size(own)
        ranges = [(low, high), (low, low), (high, high), (0, high), (low, 0)]
        ranges += [(-size * scale, size * scale) for scale in (1e-3, 1e-6, 0)]
        ranges += [(high - abs(high) * spread, high) for spread in (1e-3, 1e-6)]
        single = [0, low, high]
    else:
        return
    clamped = [(max(start, low), min(end, high)) for start, end in ranges]
    yield from (_edit(name, spec, Place.ALL, *ends) for ends in dict.fromkeys(clamped) if ends[0] <= ends[1])
    for value in (value for value in dict.fromkeys(single) if low <= value <= high):
        yield from (_edit(name, spec, place, value, value) for place in (Place.EVERY_FOURTH, Place.FIRST_ROW))


def _size(own: torch.Tensor) -> float:
    largest = float(own.double().nan_to_num(0.0, 0.0, 0.0).abs().max()) if own.numel() else 0.0
    return float(f"{largest:.1g}") or 1.0


def _edit(name: str, spec: Tensor, place: Place, low: float, high: float) -> ValueEdit:
    """The ends are kept as text, so that what is tried is exactly what is printed."""
    ends = (f"{end + 0.0:.9g}" if spec.dtype.is_floating_point else str(int(end)) for end in (low, high))
    return ValueEdit(name, place, *ends)
