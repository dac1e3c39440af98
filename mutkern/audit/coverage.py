"""Input coverage: the sizes, values and layouts that a checker passed."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from mutkern import cache
from mutkern.audit.events import Event


@dataclass(frozen=True)
class Reach:
    """The finite values and the layouts that one input tensor had."""

    low: float | None = None
    high: float | None = None
    strided: bool = False
    outside: str = ""  # the first way in which it left the legal domain
    start: str = ""  # a digest of its first elements, which shows whether the inputs vary with the seed
    special: tuple[str, ...] = ()  # the legal infinities, NaN or padding index that it held

    @classmethod
    def of(cls, tensor: torch.Tensor, values: torch.Tensor) -> Reach:
        """Measures `values`, which are all of the tensor's or a sample of them."""
        values = values if values.itemsize >= 4 else values.float()
        finite = values if values.isfinite().all() else values[values.isfinite()]
        ends = map(float, finite.aminmax()) if finite.numel() else (None, None)
        start = cache.digest(tensor.shape, repr(values.flatten()[:64].tolist()))[:12]
        return cls(*ends, strided=not tensor.is_contiguous(), start=start)  # type: ignore[misc]

    def joined(self, other: Reach) -> Reach:
        ends = [end for end in (self.low, self.high, other.low, other.high) if end is not None]
        low, high = min(ends, default=None), max(ends, default=None)
        start = cache.digest(self.start, other.start)[:12]
        special = tuple(sorted({*self.special, *other.special}))
        return Reach(low, high, self.strided or other.strided, self.outside or other.outside, start, special)


@dataclass(eq=False)
class Coverage:
    """What the calls of one function reached, for each dimension and each tensor."""

    sizes: dict[str, set[int]] = field(default_factory=dict)
    tensors: dict[str, Reach] = field(default_factory=dict)
    choices: dict[str, set[str]] = field(default_factory=dict)  # the labels of the options taken
    outside: str = ""  # the first sizes that the problem's `where` did not allow

    def merge(self, other: Coverage) -> None:
        self.outside = self.outside or other.outside
        for name, labels in other.choices.items():
            self.choices.setdefault(name, set()).update(labels)
        for name, sizes in other.sizes.items():
            self.sizes.setdefault(name, set()).update(sizes)
        for name, reach in other.tensors.items():
            self.tensors[name] = self.tensors.get(name, Reach()).joined(reach)


class InputsSeen(Event, frozen=True):
    """The coverage of one call."""

    function: str
    coverage: Coverage
