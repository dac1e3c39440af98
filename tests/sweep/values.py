"""The inputs of the forms. They depend only on a type's name, a kind and an operand's position."""

import math
import random

import numpy as np
import torch

COUNT = 1024
DTYPES = {
    "int1": torch.bool,
    **{f"{u}int{bits}": getattr(torch, f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)},
    "float8e4nv": torch.float8_e4m3fn,
    "float8e5": torch.float8_e5m2,
    **{name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")},
}


def values(type, kind, position):
    """The kinds: "edges" has special values and all sizes, "angles" lies within pi, "counts" in 1 to 31,
    and "small" has whole numbers whose sums are exact in any order."""
    dtype, generator = DTYPES[type], random.Random(f"{type} {kind} {position}")
    draws = [generator.random() for _ in range(COUNT)]
    if kind == "small":
        numbers = [int(x * 7) - (3 if dtype.is_signed else 0) for x in draws]
    elif kind == "counts":
        numbers = [1 + int(x * 31) for x in draws]
    elif not dtype.is_floating_point:
        numbers = _integers(8 * dtype.itemsize, generator, position)
    else:
        numbers = (
            [(2 * x - 1) * math.pi for x in draws] if kind == "angles" else _floats(dtype, draws, position)
        )
    if dtype == torch.bool:
        return torch.tensor([x < 0.5 for x in draws])
    if dtype.is_floating_point:
        return torch.tensor(numbers, dtype=torch.float64).to(dtype)
    words = np.array([number % 2**64 for number in numbers], np.uint64)
    return torch.from_numpy(words.astype(f"u{dtype.itemsize}").view(np.uint8)).view(dtype)


def _rotated(edges, position):
    """The first few stay in place, so that operands are sometimes equal."""
    return edges[:2] + edges[2 + 3 * position :] + edges[2 : 2 + 3 * position]


def _integers(bits, generator, position):
    top = 1 << bits - 1
    edges = _rotated([1, top - 1, 0, -1, 2, top, top + 1, -2, 3, 127, 128, 255, -129], position)
    rest = (generator.getrandbits(bits) >> (i * 7 % bits if i % 2 else 0) for i in range(COUNT - len(edges)))
    return [*edges, *rest]


def _floats(dtype, draws, position):
    info = torch.finfo(dtype)
    huge = info.max if dtype == torch.float8_e4m3fn else math.inf  # it has no infinity
    edges = [1.0, 0.0, -0.0, -1.0, huge, -huge, math.nan, 0.5, 2.5, -1.5, info.max, -info.max, info.tiny]
    edges = _rotated(
        [*edges, info.tiny * info.eps, -info.tiny / 2, 1 + info.eps, 3.0, 1 - info.eps], position
    )
    scales = [min(scale, info.max) for scale in (1, 1, 4, 30, 1, 2**-6, 1000, 2.0**40)]
    rest = ((x if i % 3 else -x) * scales[(i + position) % 8] for i, x in enumerate(draws[len(edges) :]))
    return [*edges, *rest]
