"""Group normalisation over G groups of C channels with S positions, with a weight and bias per channel."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor

EPS = 1e-5


def reference(x, weight, bias):
    centred = x - x.mean(dim=(2, 3), keepdim=True)
    variance = centred.square().mean(dim=(2, 3), keepdim=True)
    return centred * torch.rsqrt(variance + EPS) * weight[..., None] + bias[..., None]


problem = Problem(
    name="group_norm",
    dims={"B": Dim(1, 32), "G": Dim(1, 32), "C": Dim(1, 64), "S": Dim(1, 16384, tile=128)},
    inputs={
        "x": Tensor("B G C S", Range(-1000, 1000), dtype=torch.float16),
        "weight": Tensor("G C", Range(-10, 10), dtype=torch.float16),
        "bias": Tensor("G C", Range(-10, 10), dtype=torch.float16),
    },
    outputs={"y": Tensor("B G C S", dtype=torch.float16)},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"THREADS": (64, 256)}),
        Implementation("with_triton.py", tunable={"BLOCK": (64, 256), "num_warps": (2,)}),
    ],
    max_work=2**13,
)
