"""A problem that uses every kind of declaration. Its kernel is plain PyTorch, so that tests are quick."""

import math

import torch
from modes import Mode

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(a, x, floor, steps, mode, return_least):
    y = x @ (a + a.tril(-1).T if mode is Mode.SYMMETRIC else a)
    y = y if floor is None else torch.maximum(y, floor)
    return y, steps + 1, floor.min()[None] if return_least and floor is not None else y.new_ones(1)


problem = Problem(
    name="everything",
    dims={"M": Dim(0, 12), "N": Dim(1, 12, tile=4)},
    where=lambda M, N, mode: M <= N and (N % 2 == 0 or mode is Mode.LOWER),
    inputs={
        "a": Tensor("N N", Range(1, 2), structure=torch.tril, dtypes=(torch.float32, torch.bfloat16)),
        "x": Tensor("M N", Range(0, 3), dtype_of="a"),
        "floor": Tensor("N", Range(0, 30), optional=True, non_finite=(-math.inf, math.nan)),
        "steps": Tensor("2", Range(0, 0), dtype=torch.int32),
    },
    arguments={"mode": Mode, "return_least": (True, False)},
    outputs={
        "y": Tensor("M N", dtype_of="a", non_finite=(math.nan,)),
        "steps": Tensor("2", updates="steps"),
        "least": Tensor("1", when="return_least", non_finite=(-math.inf, math.nan)),
    },
    reference=reference,
    implementations=[Implementation("op.py")],
    max_calls=5,
)
