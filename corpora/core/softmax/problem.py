"""Softmax over each row of logits divided by a temperature."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(x, temperature):
    return torch.softmax(x / temperature, dim=-1)


problem = Problem(
    name="softmax",
    dims={"M": Dim(1, 1024, tile=4), "N": Dim(1, 2**17, tile=64)},
    inputs={
        "x": Tensor("M N", Range(-100, 100), dtype=torch.float16),
        "temperature": Tensor("", Range(0.25, 8), contiguous=True),
    },
    outputs={"y": Tensor("M N", dtype=torch.float16)},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"ROWS": (2, 8), "ITEMS": (1, 4)}),
        Implementation("with_triton.py", tunable={"BLOCK": (32, 128), "num_warps": (2,)}),
    ],
    max_work=2**13,
)
