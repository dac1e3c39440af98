"""SwiGLU: silu(gate) * up, where gate and up are the two halves of each row."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(x):
    gate, up = x.chunk(2, dim=-1)
    return gate * torch.sigmoid(gate) * up


problem = Problem(
    name="swiglu",
    dims={"M": Dim(1, 4096), "D": Dim(1, 16384, tile=128)},
    inputs={"x": Tensor("M 2*D", Range(-100, 100), dtype=torch.bfloat16)},
    outputs={"y": Tensor("M D", dtype=torch.bfloat16)},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"THREADS": (64, 256)}),
        Implementation("with_triton.py", tunable={"BLOCK": (64, 256), "num_warps": (2,)}),
    ],
    max_work=2**12,
)
