"""The gradients of layer normalisation, with each row's statistics recomputed."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor

EPS = 1e-5


def reference(dy, x, weight):
    centred = x - x.mean(dim=-1, keepdim=True)
    rstd = torch.rsqrt(centred.square().mean(dim=-1, keepdim=True) + EPS)
    normed, grad = centred * rstd, dy * weight
    grad = grad - grad.mean(dim=-1, keepdim=True)
    projection = (grad * normed).mean(dim=-1, keepdim=True)
    dx = rstd * (grad - normed * projection)
    return dx, (dy * normed).sum(dim=0), dy.sum(dim=0)


problem = Problem(
    name="layer_norm_backward",
    # In very short rows dx is nothing but cancellation.
    dims={"M": Dim(1, 4096, tile=4), "N": Dim(8, 16384, tile=64)},
    inputs={
        "dy": Tensor("M N", Range(-100, 100)),
        "x": Tensor("M N", Range(-100, 100)),
        "weight": Tensor("N", Range(-10, 10)),
    },
    outputs={"dx": Tensor("M N"), "dweight": Tensor("N"), "dbias": Tensor("N")},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"ROWS": (1, 2, 8)}),
        Implementation("with_triton.py", tunable={"ROWS": (2, 8), "BLOCK": (32, 128)}),
    ],
    max_work=2**12,
)
