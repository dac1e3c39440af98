"""Value patterns: arrays of amplitudes from -1 to 1, which a legal domain then maps to its values.

Stored recipes depend on every bit of these. They use only raw random integers and correctly rounded
arithmetic, so all machines agree. Add patterns freely, but never change one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mutkern.corpus.values import Floats

_MILD = 2.0**-7


@dataclass
class PatternContext:
    shape: tuple[int, ...]
    axis: int
    period: int
    phase: int
    bits: np.random.PCG64

    def unit(self) -> Floats:
        """Uniform on [0, 1)."""
        raw = self.bits.random_raw(math.prod(self.shape))
        return ((raw >> np.uint64(11)) * 2.0**-53).reshape(self.shape)

    def signed(self) -> Floats:
        return 2 * self.unit() - 1

    def signs(self) -> Floats:
        return np.where(self.unit() < 0.5, -1.0, 1.0)

    def index(self) -> NDArray[np.int64]:
        """Each element's position along the axis, plus the phase."""
        return np.indices(self.shape, sparse=True)[self.axis] + self.phase

    def extreme_where(self, chosen: NDArray[np.bool_]) -> Floats:
        return np.where(chosen, self.signs(), _MILD * self.signed())


def _channels(c: PatternContext) -> Floats:
    draws = c.bits.random_raw(c.shape[c.axis])
    return c.extreme_where(draws[c.index() % len(draws)] >> np.uint64(63) == 1)


def _repeat(c: PatternContext) -> Floats:
    size = c.shape[c.axis]
    return c.signed().take((np.arange(size) + c.phase) % min(c.period, size), axis=c.axis)


def _ramp(c: PatternContext) -> Floats:
    """Rises to 1, from below it by a share that the period sets: each value narrowly beats the last."""
    size = c.shape[c.axis]
    return np.ones(c.shape) - np.ldexp((size - 1 - c.index() % size) / size, 1 - c.period % 24)


PATTERNS: dict[str, Callable[[PatternContext], Floats]] = {
    "uniform": PatternContext.signed,
    "bell": lambda c: (c.signed() + c.signed() + c.signed() + c.signed()) / 4,
    "magnitudes": lambda c: np.ldexp(c.signs() * (1 + c.unit()) / 2, -(24 * c.unit()).astype(np.int32)),
    "positive": PatternContext.unit,
    "negative": lambda c: -c.unit(),
    "extreme": lambda c: np.ones(c.shape),
    "negative-extreme": lambda c: -np.ones(c.shape),
    "least": lambda c: np.zeros(c.shape),
    "signs": PatternContext.signs,
    "sparse": lambda c: np.where(c.unit() * (c.period + 1) < 1, c.signs(), 0.0),
    "offset": lambda c: 1 - 2.0**-10 * c.unit(),  # a large mean with a small spread
    "ties": lambda c: 1 - 2.0**-21 * c.unit(),
    "cancelling": lambda c: np.where(c.index() % 2, -1.0, 1.0) * (1 - 2.0**-6 * c.unit()),
    "bands": lambda c: c.extreme_where(c.index() // c.period % 2 == 0),
    "spike": lambda c: c.extreme_where(c.index() % c.shape[c.axis] == 0),
    "channels": _channels,
    "repeat": _repeat,
    "gaps": lambda c: np.where(c.index() // c.period % 2 == 0, -1.0, c.signed()),
    "ramp": _ramp,
    "comb": lambda c: np.where(c.index() % c.period == 0, (1 + c.unit()) / 2, _MILD * c.signed()),
}
ALONG_AN_AXIS = ("cancelling", "bands", "spike", "channels", "repeat", "gaps", "ramp", "comb")
