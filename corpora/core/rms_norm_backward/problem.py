"""The gradients of RMS normalisation in bfloat16, with the weight's gradient in float32."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor

EPS = 1e-6


def reference(dy, x, weight):
    rstd = torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + EPS)
    normed, grad = x * rstd, dy * weight
    projection = (grad * normed).mean(dim=-1, keepdim=True)
    return rstd * (grad - normed * projection), (dy * normed).sum(dim=0)


problem = Problem(
    name="rms_norm_backward",
    # In very short rows dx is nothing but cancellation.
    dims={"M": Dim(1, 16384, tile=4), "N": Dim(8, 8192, tile=64)},
    inputs={
        "dy": Tensor("M N", Range(-100, 100), dtype=torch.bfloat16),
        "x": Tensor("M N", Range(-1000, 1000), dtype=torch.bfloat16),
        "weight": Tensor("N", Range(-10, 10), dtype=torch.bfloat16),
    },
    outputs={"dx": Tensor("M N", dtype=torch.bfloat16), "dweight": Tensor("N")},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"ROWS": (2, 8), "THREADS": (32, 128)}),
        Implementation("with_triton.py", tunable={"ROWS": (2, 8), "BLOCK": (32, 128)}),
    ],
    max_work=2**12,
)
