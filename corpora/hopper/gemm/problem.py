"""A linear layer in float16, accumulated in float32. The copy engine needs rows of a multiple of 16 bytes."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(a, b, bias):
    return a @ b.T + bias


problem = Problem(
    name="hopper_gemm",
    dims={
        "M": Dim(1, 16384, tile=128),
        "N": Dim(8, 16384, tile=64, multiple_of=8),
        "K": Dim(8, 4096, tile=256, multiple_of=8),  # one tile takes each pipeline round once
    },
    inputs={  # the largest sum, 15 * 4096 + 100, still fits in float16
        "a": Tensor("M K", Range(-15, 15), dtype=torch.float16, contiguous=True),
        "b": Tensor("N K", Range(-1, 1), dtype=torch.float16, contiguous=True),
        "bias": Tensor("N", Range(-100, 100), contiguous=True),
    },
    outputs={"c": Tensor("M N", dtype=torch.float16)},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"STAGES": (2, 4)}),
        Implementation("with_triton.py", tunable={"BLOCK_K": (32,), "GROUP_M": (1,), "num_stages": (2,)}),
        Implementation("with_gluon.py", tunable={"STAGES": (2, 4), "BLOCK_K": (32,)}),
    ],
    max_work=2**22,
    capability=90,
)
