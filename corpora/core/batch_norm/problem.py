"""Batch normalisation in training, with the new running mean and the new unbiased running variance."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor

EPS = 1e-5
MOMENTUM = 0.1


def reference(x, weight, bias, running_mean, running_var):
    n = x.shape[0] * x.shape[2]
    mean = x.mean(dim=(0, 2))
    centred = x - mean[:, None]
    variance = centred.square().mean(dim=(0, 2))
    y = centred * (torch.rsqrt(variance + EPS) * weight)[:, None] + bias[:, None]
    return y, running_mean.lerp(mean, MOMENTUM), running_var.lerp(variance * n / (n - 1), MOMENTUM)


problem = Problem(
    name="batch_norm",
    # An unbiased variance needs two values.
    dims={"B": Dim(1, 64), "S": Dim(2, 16384, tile=64), "C": Dim(1, 1024)},
    inputs={
        "x": Tensor("B C S", Range(-1000, 1000)),
        "weight": Tensor("C", Range(-10, 10), contiguous=True),
        "bias": Tensor("C", Range(-10, 10), contiguous=True),
        "running_mean": Tensor("C", Range(-1000, 1000), contiguous=True),
        "running_var": Tensor("C", Range(0, 100000), contiguous=True),
    },
    outputs={"y": Tensor("B C S"), "new_mean": Tensor("C"), "new_var": Tensor("C")},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"THREADS": (32, 128)}),
        Implementation("with_triton.py", tunable={"BLOCK": (32, 128), "num_warps": (2,)}),
    ],
    max_work=2**12,
)
