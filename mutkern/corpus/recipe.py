"""A recipe is a few numbers that stand for one legal input, the same on every machine."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from mutkern import cache
from mutkern.corpus.layouts import HUGE_STRIDE, LAYOUTS, lay_out
from mutkern.corpus.patterns import PATTERNS, PatternContext
from mutkern.errors import MutkernError

if TYPE_CHECKING:
    from mutkern.corpus.problem import Problem

MOST_ELEMENTS = 2**28  # 2 GiB in float64, of which the reference needs several copies
SCHEDULES = ("ordinary", "forward", "reverse", "shuffled")
# The byte in memory that a kernel must not read. As a float the first is NaN, which max() ignores, and
# as an integer -1, which passes for padding. The others are huge numbers of either sign.
POISONS = {"nan": 0xFF, "huge": 0x7B, "negative-huge": 0xFB}
# What earlier calls were given: other values in the same memory, in other memory, or another shape.
HISTORIES = ("refilled", "redrawn", "resized")


@dataclass(frozen=True)
class TensorFill:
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
        if self.pattern not in PATTERNS or self.layout not in (*LAYOUTS, HUGE_STRIDE):
            raise ValueError(f"unknown pattern or layout: {self.pattern}, {self.layout}")
        _require_counts(self.axis, self.period - 1, self.phase)
        if not 0 < self.scale <= 1:
            raise ValueError(f"scale must be above 0 and at most 1, not {self.scale}")

    def to_json(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}


@dataclass(frozen=True)
class Recipe:
    dims: tuple[tuple[str, int], ...]
    fills: tuple[tuple[str, TensorFill], ...] = ()  # a tensor that is not named gets the default
    seed: int = 0
    schedule: str = "ordinary"
    history: str = ""
    earlier_calls: int = 0
    poison: str = "nan"
    # A dimension that is drawn this much longer and then loses its start. Only for noise; never stored.
    cut: tuple[str, int] = ("", 0)
    sanitize: bool = True  # if not, it is run as a checker would run it. Never stored either

    def __post_init__(self) -> None:
        if self.schedule not in SCHEDULES or self.poison not in POISONS:
            raise ValueError(f"unknown schedule or poison: {self.schedule}, {self.poison}")
        if self.history not in (HISTORIES if self.earlier_calls else ("",)):
            raise ValueError(f"unknown history: {self.history}")
        _require_counts(self.seed, self.earlier_calls, *(size for _, size in self.dims))
        # One spelling for each input, so that equal recipes compare and hash as equal.
        object.__setattr__(self, "dims", tuple(sorted(self.dims)))
        object.__setattr__(self, "fills", tuple(sorted((n, f) for n, f in self.fills if f != _PLAIN)))

    @property
    def key(self) -> str:
        return cache.digest(self.to_json())[:12]

    @property
    def work(self) -> int:
        return math.prod(size for _, size in self.dims)

    @property
    def needs_gpu(self) -> str:
        """Why, if it does."""
        distant = any(fill.layout == HUGE_STRIDE for _, fill in self.fills)
        return "a tensor that spans over 2^31 elements" if distant else ""

    @property
    def last_call(self) -> Recipe:
        return replace(self, history="", earlier_calls=0) if self.history else self

    @property
    def compact(self) -> Recipe:
        """The same values, in memory that any machine has."""
        near = {name: replace(f, layout="contiguous") for name, f in self.fills if f.layout == HUGE_STRIDE}
        return self.with_fills(near) if near else self

    def fill(self, name: str) -> TensorFill:
        return dict(self.fills).get(name, _PLAIN)

    def with_fills(self, fills: Mapping[str, TensorFill]) -> Recipe:
        return replace(self, fills=tuple({**dict(self.fills), **fills}.items()))

    def with_dims(self, dims: Mapping[str, int]) -> Recipe:
        return replace(self, dims=tuple({**dict(self.dims), **dims}.items()))

    def to_json(self) -> dict[str, Any]:
        tensors = {name: fill.to_json() for name, fill in self.fills}
        data = {"dims": dict(self.dims), "tensors": tensors, "seed": self.seed, "schedule": self.schedule}
        rare = {"history": self.history, "earlier_calls": self.earlier_calls, "needs_gpu": self.needs_gpu}
        rare["poison"] = self.poison != "nan" and self.poison
        return data | {key: value for key, value in rare.items() if value}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Recipe:
        fills = tuple((name, TensorFill(**fill)) for name, fill in data["tensors"].items())
        rare = data.get("history", ""), data.get("earlier_calls", 0), data.get("poison", "nan")
        return cls(tuple(data["dims"].items()), fills, data["seed"], data["schedule"], *rare)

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
        tensors, dims = [], dict(self.dims)
        uncut = {name: size + self.cut[1] * (name == self.cut[0]) for name, size in self.dims}
        for name, spec in problem.inputs.items():
            assert spec.values is not None
            fill, shape = self.fill(name), spec.sizes(dims)
            if min(shape, default=1) < 1:
                raise MutkernError(f"{problem.name}: the shape of {name} is {shape} with {dims}")
            if math.prod(shape) > MOST_ELEMENTS:
                raise MutkernError(
                    f"{problem.name}: {name} has {math.prod(shape):,} elements with {dims}, and the limit "
                    f"for a generated input is {MOST_ELEMENTS:,}. Let its dimensions go lower"
                )
            bits = np.random.PCG64([self.seed, 0 if fill.shared_draw else zlib.crc32(name.encode())])
            axis = fill.axis % max(len(shape), 1)
            starts = [max(0, whole - size) for whole, size in zip(spec.sizes(uncut), shape, strict=True)]
            drawn = tuple(size + start for size, start in zip(shape, starts, strict=True))
            context = PatternContext(drawn or (1,), axis, fill.period, fill.phase, bits)
            amplitudes = PATTERNS[fill.pattern](context) * fill.scale
            if fill.dither:
                amplitudes *= 1 - context.unit() / 256
            values = spec.values.realise(
                amplitudes[tuple(slice(start, None) for start in starts)], spec.dtype, dims
            )
            values = values.reshape(shape).to("cuda" if self.needs_gpu else "cpu")
            tensors.append(lay_out(values, fill.layout, axis, gaps))
        return tensors


def _require_counts(*numbers: object) -> None:
    if not all(isinstance(n, int) and 0 <= n < 2**48 for n in numbers):
        raise ValueError("sizes, seeds, axes, periods and phases must be whole numbers in range")


_PLAIN = TensorFill()
