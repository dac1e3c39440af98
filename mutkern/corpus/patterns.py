"""Value patterns: tensors of amplitudes from -1 to 1, which are then mapped to an input's legal values.

Stored witnesses depend on every bit of these. So a pattern uses only the random numbers of its `Sampler` and
correctly rounded arithmetic, on which all machines agree. You may add a pattern, but never change one. A new
pattern also needs a description in `words.VALUES`.

An emitted checker holds a copy of the patterns that it uses, so they may use nothing but torch.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import torch

Shape = tuple[int, ...]


@dataclass
class Sampler:
    """The shape of a tensor to fill, and a source of float64 random numbers from 0 up to 1."""

    shape: Shape
    rand: Callable[[Shape], torch.Tensor]


def all_positive(s: Sampler) -> torch.Tensor:
    return s.rand(s.shape)


def all_negative(s: Sampler) -> torch.Tensor:
    return -s.rand(s.shape)


def uniform(s: Sampler) -> torch.Tensor:
    return 2 * s.rand(s.shape) - 1


def bell_shaped(s: Sampler) -> torch.Tensor:
    return (uniform(s) + uniform(s) + uniform(s) + uniform(s)) / 4


def random_signs(s: Sampler) -> torch.Tensor:
    return 1 - 2 * (s.rand(s.shape) < 0.5).double()


def many_magnitudes(s: Sampler) -> torch.Tensor:
    return random_signs(s) * (1 + s.rand(s.shape)) / (2 << (24 * s.rand(s.shape)).long())


def all_highest(s: Sampler) -> torch.Tensor:
    return torch.ones(s.shape, dtype=torch.float64, device="cpu")


def all_lowest(s: Sampler) -> torch.Tensor:
    return -all_highest(s)


def all_zero(s: Sampler) -> torch.Tensor:
    return 0 * all_highest(s)


def mostly_zero(s: Sampler, period: int = 1) -> torch.Tensor:
    return torch.where(s.rand(s.shape) * (period + 1) < 1, random_signs(s), 0.0)


def large_mean(s: Sampler) -> torch.Tensor:
    return 1 - s.rand(s.shape) / 2**10


def near_ties(s: Sampler) -> torch.Tensor:
    return 1 - s.rand(s.shape) / 2**21


def position(s: Sampler, axis: int, phase: int = 0) -> torch.Tensor:
    """Returns each element's index along an axis, plus `phase`, in a shape that broadcasts."""
    return (torch.arange(s.shape[axis], device="cpu") + phase).view(-1, *[1] * (len(s.shape) - 1 - axis))


def peaks(s: Sampler, where: torch.Tensor) -> torch.Tensor:
    """Returns -1 or 1 in the given places, and small values elsewhere."""
    return torch.where(where, random_signs(s), uniform(s) / 128)


def cancelling(s: Sampler, axis: int = 0, phase: int = 0) -> torch.Tensor:
    return (1 - position(s, axis, phase) % 2 * 2) * (1 - s.rand(s.shape) / 64)


def extreme_bands(s: Sampler, axis: int = 0, period: int = 1, phase: int = 0) -> torch.Tensor:
    return peaks(s, position(s, axis, phase) // period % 2 == 0)


def extreme_slice(s: Sampler, axis: int = 0, phase: int = 0) -> torch.Tensor:
    return peaks(s, position(s, axis, phase) % s.shape[axis] == 0)


def extreme_channels(s: Sampler, axis: int = 0, phase: int = 0) -> torch.Tensor:
    return peaks(s, s.rand((s.shape[axis],))[position(s, axis, phase) % s.shape[axis]] >= 0.5)


def repeating(s: Sampler, axis: int = 0, period: int = 1, phase: int = 0) -> torch.Tensor:
    return uniform(s).index_select(axis, position(s, axis, phase).flatten() % min(period, s.shape[axis]))


def lowest_bands(s: Sampler, axis: int = 0, period: int = 1, phase: int = 0) -> torch.Tensor:
    return torch.where(position(s, axis, phase) // period % 2 == 0, -1.0, uniform(s))


def rising_ramp(s: Sampler, axis: int = 0, period: int = 1, phase: int = 0) -> torch.Tensor:
    """Returns values that rise to 1, each a little above the last. `period` sets the slope."""
    steps_left = s.shape[axis] - 1 - position(s, axis, phase) % s.shape[axis]
    return all_highest(s) - steps_left.double() / s.shape[axis] * 2.0 ** (1 - period % 24)


def large_lane(s: Sampler, axis: int = 0, period: int = 1, phase: int = 0) -> torch.Tensor:
    return torch.where(position(s, axis, phase) % period == 0, (1 + s.rand(s.shape)) / 2, uniform(s) / 128)


# The keys are the names that recipes store. The witness search depends on their order.
PATTERNS: dict[str, Callable[..., torch.Tensor]] = {
    "uniform": uniform,
    "bell": bell_shaped,
    "magnitudes": many_magnitudes,
    "positive": all_positive,
    "negative": all_negative,
    "extreme": all_highest,
    "negative-extreme": all_lowest,
    "least": all_zero,
    "signs": random_signs,
    "sparse": mostly_zero,
    "offset": large_mean,
    "ties": near_ties,
    "cancelling": cancelling,
    "bands": extreme_bands,
    "spike": extreme_slice,
    "channels": extreme_channels,
    "repeat": repeating,
    "gaps": lowest_bands,
    "ramp": rising_ramp,
    "comb": large_lane,
}
# Which of `axis`, `period` and `phase` each pattern takes.
PARAMETERS = {name: [*inspect.signature(function).parameters][1:] for name, function in PATTERNS.items()}
ALONG_AN_AXIS = tuple(name for name in PATTERNS if "axis" in PARAMETERS[name])
