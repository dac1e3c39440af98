"""Recipes: short descriptions from which one legal input is built, with the same bits on every machine."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from mutkern import cache
from mutkern.corpus import parameters
from mutkern.corpus.calling import as_tuple
from mutkern.corpus.choices import Choices
from mutkern.corpus.layouts import HUGE_STRIDE, LAYOUTS, lay_out
from mutkern.corpus.patterns import PARAMETERS, PATTERNS, Sampler, Shape
from mutkern.corpus.values import PADDED_BELOW, rounded
from mutkern.errors import MutkernError

if TYPE_CHECKING:
    from mutkern.corpus.forms import Form
    from mutkern.corpus.problem import Problem

MOST_ELEMENTS = 2**28  # 2 GiB in float64, of which the reference needs several copies
SEED_STEP = 7919  # each call takes the next seed, so seeds that must be unrelated lie this far apart
SCHEDULES = ("ordinary", "forward", "reverse", "shuffled")
# The byte in memory that a kernel must not read. As a float the first is NaN, which max() ignores, and
# as an integer -1, which passes for padding. The others are huge numbers of either sign.
POISONS = {"nan": 0xFF, "huge": 0x7B, "negative-huge": 0xFB}
# What earlier calls were given: other values in the same memory, in other memory, or another shape.
HISTORIES = ("refilled", "redrawn", "resized")
# Two further histories: the earlier calls had other choices, or they handed on the inputs that they updated.
RECONFIGURED, CONTINUED = "reconfigured", "continued"
NON_FINITE = ("inf", "-inf", "nan")


@dataclass(frozen=True)
class TensorFill:
    """The values and the memory layout of one input tensor."""

    pattern: str = "uniform"
    scale: float = 1.0  # the fraction of the legal range that is used
    axis: int = 0
    period: int = 1
    phase: int = 0
    shared_draw: bool = False  # tensors with this flag get the same random numbers, so q can equal k
    dither: bool = False  # each element shrinks by its own random fraction, up to 1/256
    layout: str = "contiguous"
    non_finite: str = ""  # this replaces the values at the lowest amplitudes, as padding replaces indices

    def __post_init__(self) -> None:
        _require_counts(self.axis, self.period - 1, self.phase)
        if not 0 < self.scale <= 1:
            raise ValueError(f"scale must be above 0 and at most 1, not {self.scale}")
        if self.non_finite not in ("", *NON_FINITE):
            raise ValueError(f"unknown non-finite value: {self.non_finite}")

    def arguments(self, shape: Shape) -> dict[str, int]:
        """Returns the keyword arguments of the pattern's function, for a tensor of this shape."""
        given = {"axis": self.axis % len(shape), "period": self.period, "phase": self.phase}
        return {name: given[name] for name in PARAMETERS[self.pattern]}

    def to_json(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}


@dataclass(frozen=True)
class Recipe:
    """One input of a problem, and the conditions under which a kernel is run on it."""

    dims: tuple[tuple[str, int], ...]
    fills: tuple[tuple[str, TensorFill], ...] = ()  # a tensor that is not named gets the default
    seed: int = 0
    schedule: str = "ordinary"
    history: str = ""
    earlier_calls: int = 0
    poison: str = "nan"
    # This dimension is generated longer by this much, and its start is cut off. It is never stored.
    cut: tuple[str, int] = ("", 0)
    sanitize: bool = True  # False runs the kernel as a checker would, without memory checks. Never stored
    choices: Choices = ()  # one that is not named takes its first option
    parameters: str = ""  # a kind of values for a module's parameters, instead of the initial ones

    def __post_init__(self) -> None:
        if self.parameters not in ("", *parameters.KINDS):
            raise ValueError(f"unknown kind of parameters: {self.parameters}")
        if self.schedule not in SCHEDULES or self.poison not in POISONS:
            raise ValueError(f"unknown schedule or poison: {self.schedule}, {self.poison}")
        if self.history not in ((*HISTORIES, RECONFIGURED, CONTINUED) if self.earlier_calls else ("",)):
            raise ValueError(f"unknown history: {self.history}")
        _require_counts(self.seed, self.earlier_calls, *(size for _, size in self.dims))
        # Sorted and without defaults, so that equal recipes compare and hash as equal.
        object.__setattr__(self, "dims", tuple(sorted(self.dims)))
        object.__setattr__(self, "choices", tuple(sorted(self.choices)))
        object.__setattr__(self, "fills", tuple(sorted((n, f) for n, f in self.fills if f != _PLAIN)))

    @property
    def key(self) -> str:
        """A short digest, by which witnesses.json refers to the recipe."""
        return cache.digest(self.to_json())[:12]

    @property
    def work(self) -> int:
        """The product of all dimensions, as a rough measure of the run time."""
        return math.prod(size or 1 for _, size in self.dims)

    @property
    def needs_gpu(self) -> str:
        """The reason why only a GPU can hold this input, or an empty string."""
        is_huge = any(fill.layout == HUGE_STRIDE for _, fill in self.fills)
        return "a tensor that spans over 2^31 elements" if is_huge else ""

    @property
    def last_call(self) -> Recipe:
        """The same input without the calls that come before it, unless those make its state."""
        return self if self.history == CONTINUED else self.first_call

    @property
    def first_call(self) -> Recipe:
        """The same recipe without any earlier calls."""
        return replace(self, history="", earlier_calls=0) if self.history else self

    @property
    def compact(self) -> Recipe:
        """The same values without huge strides, so that they fit into the memory of any machine."""
        near = {name: replace(f, layout="contiguous") for name, f in self.fills if f.layout == HUGE_STRIDE}
        return self.with_fills(near) if near else self

    def fill(self, name: str) -> TensorFill:
        return dict(self.fills).get(name, _PLAIN)

    def with_fills(self, fills: Mapping[str, TensorFill]) -> Recipe:
        return replace(self, fills=tuple({**dict(self.fills), **fills}.items()))

    def with_dims(self, dims: Mapping[str, int]) -> Recipe:
        return replace(self, dims=tuple({**dict(self.dims), **dims}.items()))

    def with_choices(self, choices: Mapping[str, str]) -> Recipe:
        return replace(self, choices=tuple({**dict(self.choices), **choices}.items()))

    def earlier(self, call: int) -> Recipe:
        """The recipe for one of the calls before this one."""
        return replace(self.first_call, seed=self.seed + 1 + call)

    def to_json(self) -> dict[str, Any]:
        tensors = {name: fill.to_json() for name, fill in self.fills}
        data = {"dims": dict(self.dims), "tensors": tensors, "seed": self.seed, "schedule": self.schedule}
        rare = {"history": self.history, "earlier_calls": self.earlier_calls, "needs_gpu": self.needs_gpu}
        rare["poison"] = self.poison != "nan" and self.poison
        rare |= {"choices": dict(self.choices), "parameters": self.parameters}
        return data | {key: value for key, value in rare.items() if value}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Recipe:
        fills = tuple((name, TensorFill(**fill)) for name, fill in data["tensors"].items())
        for _, fill in fills:  # a suite's inputs have a further pattern and layout, but are never read back
            if fill.pattern not in PATTERNS or fill.layout not in (*LAYOUTS, HUGE_STRIDE):
                raise ValueError(f"unknown pattern or layout: {fill.pattern}, {fill.layout}")
        rare = data.get("history", ""), data.get("earlier_calls", 0), data.get("poison", "nan")
        choices = tuple((name, str(label)) for name, label in data.get("choices", {}).items())
        recipe = cls(
            tuple(data["dims"].items()), fills, data["seed"], data["schedule"], *rare, choices=choices
        )
        return replace(recipe, parameters=data.get("parameters", ""))

    def is_legal(self, problem: Problem) -> bool:
        """Tells whether the input is in the problem's domain, which may have shrunk since it was stored."""
        dims = dict(self.dims)
        return (
            dims.keys() == problem.dims.keys()
            and all(dim.nearest(dims[name]) == dims[name] for name, dim in problem.dims.items())
            and all(name in problem.inputs for name, _ in self.fills)
            and all(f.layout == "contiguous" or not problem.inputs[name].contiguous for name, f in self.fills)
            and all(f.non_finite in ("", *map(repr, problem.inputs[n].non_finite)) for n, f in self.fills)
            and all(f.layout != "broadcast" or not is_dense(problem, name) for name, f in self.fills)
            and all(label in problem.choices.get(name, ()) for name, label in self.choices)
            and self.parameters in ("", *parameters.kinds_of(problem))
            and (self.history != CONTINUED or self.earlier_calls < problem.max_calls)
            and problem.form(self.choices).allows(dims)
        )

    def build(self, problem: Problem, gaps: int = 0) -> list[torch.Tensor]:
        """Returns new tensors for the inputs of its form. The byte `gaps` lies between their elements.

        If the call continues others, the inputs that those update hold what the reference makes of them.
        """
        form = problem.form(self.choices)
        tensors = self._drawn(form, gaps)
        if self.history == CONTINUED:
            for name, state in self._state(form).items():
                tensors[list(form.inputs).index(name)].copy_(state)
        return tensors

    def _state(self, form: Form) -> dict[str, torch.Tensor]:
        assert form.reference is not None
        state: dict[str, torch.Tensor] = {}
        for call in range(self.earlier_calls):
            given = dict(zip(form.inputs, self.earlier(call).compact.build(form), strict=True)) | state
            wide = (x.double() if x.is_floating_point() else x for x in given.values())
            results = zip(
                form.outputs.values(), as_tuple(form.reference(*(x.contiguous() for x in wide))), strict=True
            )
            state = {
                t.updates: rounded(y.round() if t.quantised else y, t.dtype) for t, y in results if t.updates
            }
        return state

    def _drawn(self, problem: Problem, gaps: int) -> list[torch.Tensor]:
        tensors, dims = [], dict(self.dims)
        uncut = {name: size + self.cut[1] * (name == self.cut[0]) for name, size in self.dims}
        for name, spec in problem.inputs.items():
            assert spec.values is not None
            fill, shape = self.fill(name), spec.sizes(dims)
            if min(shape, default=0) < 0:
                raise MutkernError(f"{problem.name}: the shape of {name} is {shape} with {dims}")
            if 0 in shape:
                tensors.append(
                    torch.zeros(shape, dtype=spec.dtype, device="cuda" if self.needs_gpu else "cpu")
                )
                continue
            if math.prod(shape) > MOST_ELEMENTS:
                raise MutkernError(
                    f"{problem.name}: {name} has {math.prod(shape):,} elements with {dims}, and the limit "
                    f"for a generated input is {MOST_ELEMENTS:,}. Allow smaller sizes for its dimensions"
                )
            starts = [max(0, whole - size) for whole, size in zip(spec.sizes(uncut), shape, strict=True)]
            drawn = tuple(size + start for size, start in zip(shape, starts, strict=True))
            amplitudes = self._amplitudes(name, drawn or (1,))[tuple(slice(start, None) for start in starts)]
            values = spec.values.realise(amplitudes.numpy(), spec.dtype, dims)
            if fill.non_finite:
                special = torch.tensor(float(fill.non_finite), device="cpu").to(spec.dtype)
                values = torch.where(amplitudes < PADDED_BELOW * fill.scale, special, values)
            values = spec.structured(values.reshape(shape)).to("cuda" if self.needs_gpu else "cpu")
            tensors.append(lay_out(values, fill.layout, fill.axis % max(len(shape), 1), gaps))
        return tensors

    def _amplitudes(self, name: str, shape: Shape) -> torch.Tensor:
        fill = self.fill(name)
        bits = np.random.PCG64([self.seed, 0 if fill.shared_draw else zlib.crc32(name.encode())])

        def rand(size: Shape) -> torch.Tensor:
            # Only the raw bits of a generator are the same in every version of NumPy.
            return torch.from_numpy((bits.random_raw(math.prod(size)) >> np.uint64(11)) * 2.0**-53).view(size)

        amplitudes = PATTERNS[fill.pattern](Sampler(shape, rand), **fill.arguments(shape)) * fill.scale
        return amplitudes * (1 - rand(shape) / 256) if fill.dither else amplitudes


def is_dense(problem: Problem, name: str) -> bool:
    """Tells whether each element of an input needs memory of its own, so that it cannot be broadcast."""
    return problem.inputs[name].structure is not None or name in problem.updated


def _require_counts(*numbers: object) -> None:
    if not all(isinstance(n, int) and 0 <= n < 2**48 for n in numbers):
        raise ValueError("sizes, seeds, axes, periods and phases must be whole numbers in range")


_PLAIN = TensorFill()
