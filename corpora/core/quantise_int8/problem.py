"""Symmetric quantisation of each row to int8, with a float32 scale for the row."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor

EPS = 1e-5


def reference(x):
    scale = x.abs().amax(dim=-1).clamp(min=EPS) / 127
    return x / scale[:, None], scale


problem = Problem(
    name="quantise_int8",
    dims={"M": Dim(1, 65536), "N": Dim(1, 65536, tile=128)},
    inputs={"x": Tensor("M N", Range(-60000, 60000), dtype=torch.float16)},
    outputs={"q": Tensor("M N", dtype=torch.int8, quantised=True), "scale": Tensor("M")},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"THREADS": (64, 256)}),
        Implementation("with_triton.py", tunable={"BLOCK": (64, 256), "num_warps": (4,)}),
    ],
    max_work=2**11,
)
