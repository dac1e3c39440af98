"""Keeps what a call returned or changed, and measures how far a variant's answer is from it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch

from mutkern.audit import arrays
from mutkern.corpus.domain import Tensor
from mutkern.corpus.problem import Precision
from mutkern.witness import no_reference
from mutkern.witness.measure import Errors, allclose_tolerance


@dataclass(frozen=True)
class Answer:
    """One output of one call. Of a large one it holds a sample, and a fault outside that stays undecided."""

    shape: tuple[int, ...]
    values: torch.Tensor
    is_finite: bool  # all of it, and not only the sample

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Answer:
        is_finite = True
        if tensor.is_floating_point() and tensor.numel():
            extremes = (tensor.half() if tensor.element_size() == 1 else tensor).aminmax()
            is_finite = all(math.isfinite(float(x)) for x in extremes)
        return cls(tuple(tensor.shape), arrays.sample(tensor), is_finite)

    @property
    def form(self) -> object:
        return self.shape, self.values.dtype

    @property
    def rounding(self) -> float:
        """The tolerance of `allclose` that an exact result needs once it is rounded to this dtype."""
        size, dtype = largest(self.values), self.values.dtype
        return torch.finfo(dtype).eps / 2 * size / (1 + size) if dtype.is_floating_point else 0.0

    def unwritten(self, poisoned: Answer | None) -> torch.Tensor:
        """Flags the elements that the original leaves as it found them, which nobody can rely on."""
        values = self.values.double()
        if poisoned is None or poisoned.form != self.form:
            return values.isnan() | (values == 0)
        other = poisoned.values.double()
        return values.isnan() | other.isnan() if self.values.is_floating_point() else values != other


@dataclass(frozen=True)
class Expected:
    """An answer of the original's, with what a declared problem would say about that output."""

    answer: Answer
    spec: Tensor
    precision: Precision
    input_size: float  # the largest magnitude among the call's inputs


class Comparison:
    """Compares two answers of the same form, on the elements that are not `ignored`."""

    def __init__(self, actual: Answer, expected: Expected, ignored: torch.Tensor) -> None:
        self._actual, self._expected = actual, expected
        self._got, self._wanted = actual.values.double(), expected.answer.values.double()
        self._compared = ~ignored & self._wanted.isfinite()
        distances = (self._got - self._wanted).abs().nan_to_num(math.inf, math.inf)
        self.distances = distances.masked_fill(ignored | (self._got == self._wanted), 0)
        outside_sample = expected.answer.is_finite and not actual.is_finite and not ignored.any()
        self.is_non_finite = outside_sample or bool(self.distances.isinf().any())

    def is_reordered(self) -> bool:
        """Whether the two have the same values, perhaps in other places."""
        got, wanted = (values[self._compared].sort().values for values in (self._got, self._wanted))
        return torch.equal(got, wanted)

    def errors(self) -> Errors:
        expected, got, wanted = self._expected, self._got[self._compared], self._wanted[self._compared]
        if expected.spec.dtype.is_floating_point:
            limits = torch.finfo(expected.spec.dtype)
            # An output this far below its inputs may be nothing but rounding, as the gradient of a softmax's
            # sum is. One more element, as large as the inputs, makes the errors relative to those.
            if largest(wanted) < 8 * min(limits.eps, Precision().epsilon) * expected.input_size:
                size = wanted.new_tensor([min(expected.input_size, limits.max)]).to(expected.spec.dtype)
                got, wanted = (torch.cat([values, size.double()]) for values in (got, wanted))
        return no_reference.errors(expected.spec, expected.precision, got.to(expected.spec.dtype), wanted)

    def tolerance(self) -> float:
        return allclose_tolerance(self._got[self._compared], self._wanted[self._compared])

    def worst_element(self, places: torch.Tensor | slice) -> tuple[tuple[int, ...], float, float]:
        """Finds the largest error's index, expected value and actual value. `places` are the sample's."""
        at = int(self.distances.argmax())
        index = np.unravel_index(at if isinstance(places, slice) else int(places[at]), self._actual.shape)
        return tuple(map(int, index)), float(self._wanted[at]), float(self._got[at])


def largest(values: torch.Tensor) -> float:
    return float(values.double().nan_to_num(0, 0, 0).abs().max()) if values.numel() else 0.0
