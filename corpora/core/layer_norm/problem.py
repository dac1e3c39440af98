"""Layer normalisation of each row, with a weight and a bias."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor

EPS = 1e-5


def reference(x, weight, bias):
    centred = x - x.mean(dim=-1, keepdim=True)
    variance = centred.square().mean(dim=-1, keepdim=True)
    return centred * torch.rsqrt(variance + EPS) * weight + bias


problem = Problem(
    name="layer_norm",
    dims={"M": Dim(1, 512), "N": Dim(1, 16384, tile=128)},
    inputs={
        "x": Tensor("M N", Range(-1000, 1000)),
        "weight": Tensor("N", Range(-10, 10)),
        "bias": Tensor("N", Range(-10, 10)),
    },
    outputs={"y": Tensor("M N")},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"ITEMS": (1, 4), "MAX_THREADS": (96, 1024)}),
        Implementation("with_triton.py", tunable={"BLOCK": (64, 256), "num_warps": (2,)}),
    ],
    max_work=2**14,
)
