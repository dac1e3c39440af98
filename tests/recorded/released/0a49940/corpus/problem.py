"""Softmax over the rows of a matrix."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(x):
    return torch.softmax(x, dim=-1)


problem = Problem(
    name="softmax",
    dims={"M": Dim(1, 64), "N": Dim(1, 1024, tile=128)},
    inputs={"x": Tensor("M N", Range(-200, 200))},
    outputs={"y": Tensor("M N")},
    reference=reference,
    implementations=[
        Implementation("block.py", "block.cu", tunable={"THREADS": (64, 256)}),
        Implementation("row.py"),
    ],
)
