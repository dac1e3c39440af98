"""A recipe is a few numbers that stand for one legal input, the same on every machine."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from mutkern import cache
from mutkern.corpus.domain import Dim
from mutkern.corpus.layouts import LAYOUTS, lay_out
from mutkern.corpus.patterns import ALONG_AN_AXIS, PATTERNS, Canvas

if TYPE_CHECKING:
    from mutkern.corpus.problem import Problem

SCHEDULES = ("ordinary", "forward", "reverse", "shuffled")
# For each neighbour in turn: whether it is dithered, and by how many quarters of a tile it is shorter.
_NEIGHBOURS = ((False, 0), (False, 0), (True, 0), (True, 1), (True, 2), (True, 3))


@dataclass(frozen=True)
class Fill:
    """How one tensor is made."""

    pattern: str = "uniform"
    scale: float = 1.0  # the share of the legal range that is used
    axis: int = 0
    period: int = 1
    phase: int = 0
    shared_draw: bool = False  # tensors with this draw the same random numbers, which can make q equal k
    dither: bool = False  # each element shrinks by its own random share, up to 1/256
    layout: str = "contiguous"

    def __post_init__(self) -> None:
        if self.pattern not in PATTERNS or self.layout not in LAYOUTS:
            raise ValueError(f"unknown pattern or layout: {self.pattern}, {self.layout}")
        _require_counts(self.axis, self.period - 1, self.phase)
        if not 0 < self.scale <= 1:
            raise ValueError(f"scale must be above 0 and at most 1, not {self.scale}")

    def to_json(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}


@dataclass(frozen=True)
class Recipe:
    dims: tuple[tuple[str, int], ...]
    fills: tuple[tuple[str, Fill], ...] = ()  # a tensor that is not named gets the default
    seed: int = 0
    schedule: str = "ordinary"

    def __post_init__(self) -> None:
        if self.schedule not in SCHEDULES:
            raise ValueError(f"unknown schedule: {self.schedule}")
        _require_counts(self.seed, *(size for _, size in self.dims))
        # One spelling for each input, so that equal recipes compare and hash as equal.
        object.__setattr__(self, "dims", tuple(sorted(self.dims)))
        object.__setattr__(self, "fills", tuple(sorted((n, f) for n, f in self.fills if f != Fill())))

    @property
    def key(self) -> str:
        return cache.digest(self.to_json())[:12]

    @property
    def work(self) -> int:
        return math.prod(size for _, size in self.dims)

    def fill(self, name: str) -> Fill:
        return dict(self.fills).get(name, Fill())

    def with_fills(self, fills: Mapping[str, Fill]) -> Recipe:
        return replace(self, fills=tuple({**dict(self.fills), **fills}.items()))

    def with_dims(self, dims: Mapping[str, int]) -> Recipe:
        return replace(self, dims=tuple({**dict(self.dims), **dims}.items()))

    def to_json(self) -> dict[str, Any]:
        tensors = {name: fill.to_json() for name, fill in self.fills}
        return {"dims": dict(self.dims), "tensors": tensors, "seed": self.seed, "schedule": self.schedule}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Recipe:
        fills = tuple((name, Fill(**fill)) for name, fill in data["tensors"].items())
        return cls(tuple(data["dims"].items()), fills, data["seed"], data["schedule"])

    def is_legal(self, problem: Problem) -> bool:
        """A stored recipe stops being legal when the problem's domain is narrowed."""
        dims = dict(self.dims)
        return (
            dims.keys() == problem.dims.keys()
            and all(dim.nearest(dims[name]) == dims[name] for name, dim in problem.dims.items())
            and all(name in problem.inputs for name, _ in self.fills)
            and all(f.layout == "contiguous" or not problem.inputs[name].contiguous for name, f in self.fills)
        )

    def build(self, problem: Problem, gaps: int = 0) -> list[torch.Tensor]:
        """New input tensors. `gaps` is the byte that lies between the elements of a strided one."""
        tensors = []
        for name, spec in problem.inputs.items():
            assert spec.values is not None
            fill, shape = self.fill(name), spec.sizes(dict(self.dims))
            bits = np.random.PCG64([self.seed, 0 if fill.shared_draw else zlib.crc32(name.encode())])
            axis = fill.axis % max(len(shape), 1)
            canvas = Canvas(shape or (1,), axis, fill.period, fill.phase, bits)
            amplitudes = PATTERNS[fill.pattern](canvas) * fill.scale
            if fill.dither:
                amplitudes *= 1 - canvas.unit() / 256
            values = spec.values.realise(amplitudes, spec.dtype)
            tensors.append(lay_out(values.reshape(shape), fill.layout, axis, gaps))
        return tensors

    def neighbours(self, problem: Problem, count: int) -> list[Recipe]:
        """Inputs of the same character: other draws, shifted bands and ends, slightly other values.

        A correct kernel's error on one input is partly luck, such as a band that lines up with its
        tiles, a last tile that is nearly empty, or a constant whose multiples happen to be exact.
        """
        return [
            replace(self, seed=self.seed + 7919 * step)
            .with_fills({name: _nudged(self.fill(name), step, dither) for name in problem.inputs})
            .with_dims({name: _shortened(problem.dims[name], size, quarters) for name, size in self.dims})
            for step, (dither, quarters) in zip(range(1, count + 1), itertools.cycle(_NEIGHBOURS))
        ]


def _shortened(dim: Dim, size: int, quarters: int) -> int:
    """Never longer, since a longer sum would be noisier than the input itself."""
    return dim.nearest(size - dim.tile * quarters // 4) if dim.tile and size > dim.tile else size


def _nudged(fill: Fill, step: int, dither: bool) -> Fill:
    shift = step + fill.period * step // 7 if fill.pattern in ALONG_AN_AXIS else 0
    return replace(fill, scale=fill.scale * (1 - step / 389), phase=fill.phase + shift, dither=dither)


def _require_counts(*numbers: object) -> None:
    if not all(isinstance(n, int) and 0 <= n < 2**48 for n in numbers):
        raise ValueError("sizes, seeds, axes, periods and phases must be whole numbers in range")
