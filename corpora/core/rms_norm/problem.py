"""Adds a residual and RMS-normalises each row of the sum; returns that and the sum."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor

EPS = 1e-6


def reference(x, residual, weight):
    hidden = x + residual
    return hidden * torch.rsqrt(hidden.square().mean(dim=-1, keepdim=True) + EPS) * weight, hidden


problem = Problem(
    name="rms_norm",
    dims={"M": Dim(1, 512), "N": Dim(2, 16384, tile=128, multiple_of=2)},
    inputs={
        "x": Tensor("M N", Range(-1000, 1000), dtype=torch.bfloat16, contiguous=True),
        "residual": Tensor("M N", Range(-1000, 1000), dtype=torch.bfloat16, contiguous=True),
        "weight": Tensor("N", Range(-10, 10), dtype=torch.bfloat16, contiguous=True),
    },
    outputs={"y": Tensor("M N", dtype=torch.bfloat16), "new_residual": Tensor("M N", dtype=torch.bfloat16)},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"THREADS": (32, 128)}),
        Implementation("with_triton.py", tunable={"BLOCK": (64, 256), "num_warps": (2,)}),
    ],
    max_work=2**14,
)
