"""The learnable parameters of a module, as a part of the input that no call passes.

A weight that starts as ones hides a kernel that ignores it. So a recipe may name other values for the
parameters that start as a constant, and both the reference and the kernel then run with those.
"""

from __future__ import annotations

import contextlib
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

if TYPE_CHECKING:
    from mutkern.corpus.problem import Problem

# "shifted" keeps each parameter near its initial value. "signed" also negates half of its elements.
KINDS = ("shifted", "signed")
NAME, INITIAL = "parameters", "initial"  # in a report's coverage

_active = [""]  # not a context variable, because launch code may use threads


class ModuleReference:
    """A reference that is a module. `varied` names its parameters that may have other values."""

    varied: Sequence[str] = ()

    def varied_values(self) -> dict[str, torch.Tensor]:
        """What those parameters hold now, by name."""
        raise NotImplementedError


def kinds_of(problem: Problem) -> tuple[str, ...]:
    """The kinds of parameters that are legal for a problem, besides the initial ones."""
    return KINDS if isinstance(problem.reference, ModuleReference) and problem.reference.varied else ()


def current() -> str:
    """The kind of parameters for a call that starts now. It is empty for the initial ones."""
    return _active[-1]


@contextlib.contextmanager
def using(kind: str) -> Iterator[None]:
    _active.append(kind)
    try:
        yield
    finally:
        _active.pop()


def values(kind: str, initial: float, shape: Sequence[int]) -> torch.Tensor:
    """Returns float32 values for a parameter whose elements all start as `initial`.

    They depend on neither its name nor its axes, so two modules agree without knowing of each other.
    """
    count = math.prod(shape)
    bits = np.random.PCG64([count, zlib.crc32(f"{initial:.5g}".encode())]).random_raw(count)
    shifts = (bits >> np.uint64(11)) * 2.0**-53 - 0.5
    shifts += np.copysign(0.125, shifts)  # never so small that a scalar stays as it was
    drawn = initial + shifts * (abs(initial) or 1.0)
    if kind == "signed" and count > 1:
        drawn *= 1.0 - 2.0 * (bits & np.uint64(1))
    return torch.tensor(drawn.astype(np.float32), device="cpu").view(tuple(shape))
