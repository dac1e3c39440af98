"""Adds a bias to each row, then applies GELU in its tanh approximation."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(x, bias):
    return torch.nn.functional.gelu(x + bias, approximate="tanh")


problem = Problem(
    name="bias_gelu",
    dims={"M": Dim(1, 4096), "N": Dim(1, 16384, tile=512)},
    inputs={
        "x": Tensor("M N", Range(-100, 100), dtype=torch.float16),
        "bias": Tensor("N", Range(-10, 10), dtype=torch.float16),
    },
    outputs={"y": Tensor("M N", dtype=torch.float16)},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"THREADS": (32, 128), "PASSES": (1,)}),
        Implementation("with_triton.py", tunable={"BLOCK": (256, 1024), "num_warps": (4,)}),
    ],
    max_work=2**14,
)
