"""Causal depthwise convolution of width 4, with a bias and SiLU."""

import torch
import torch.nn.functional as F

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(x, weight, bias):
    windows = F.pad(x, (3, 0)).unfold(-1, 4, 1)
    return F.silu((windows * weight[:, None, :]).sum(-1) + bias[:, None])


problem = Problem(
    name="conv1d",
    dims={"B": Dim(1, 32), "T": Dim(1, 32768, tile=128), "C": Dim(1, 4096)},
    inputs={
        "x": Tensor("B C T", Range(-100, 100), dtype=torch.bfloat16),
        "weight": Tensor("C 4", Range(-2, 2), dtype=torch.bfloat16),
        "bias": Tensor("C", Range(-10, 10), dtype=torch.bfloat16),
    },
    outputs={"y": Tensor("B C T", dtype=torch.bfloat16)},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"TILE": (64, 256), "THREADS": (32,)}),
        Implementation("with_triton.py", tunable={"BLOCK_T": (64, 256), "num_warps": (1,)}),
    ],
    max_work=2**14,
)
