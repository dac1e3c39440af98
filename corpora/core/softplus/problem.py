"""Softplus: log(1 + exp(beta x)) / beta, or x itself where beta x is above a threshold."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor

THRESHOLD = 20.0


def reference(x, beta):
    return torch.where(beta * x > THRESHOLD, x, (beta * x).exp().log1p() / beta)


problem = Problem(
    name="softplus",
    dims={"N": Dim(1, 2**24, tile=256)},
    inputs={"x": Tensor("N", Range(-100, 100)), "beta": Tensor("", Range(0.25, 4), contiguous=True)},
    outputs={"y": Tensor("N")},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"THREADS": (32, 128), "ITEMS": (2,)}),
        Implementation("with_triton.py", tunable={"BLOCK": (128, 512), "num_warps": (4,)}),
    ],
    max_work=2**14,
)
