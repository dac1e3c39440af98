"""A float16 matrix product on tensor cores, accumulated in float32."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(a, b):
    return a @ b


problem = Problem(
    name="matmul_fp16",
    dims={
        "M": Dim(1, 16384, tile=32),
        "N": Dim(16, 16384, tile=32, multiple_of=16),
        "K": Dim(16, 4096, tile=32, multiple_of=16),
    },
    inputs={  # the largest sum, 15 * 4096, still fits in float16
        "a": Tensor("M K", Range(-15, 15), dtype=torch.float16, contiguous=True),
        "b": Tensor("K N", Range(-1, 1), dtype=torch.float16, contiguous=True),
    },
    outputs={"c": Tensor("M N", dtype=torch.float16)},
    reference=reference,
    implementations=[
        Implementation(
            "with_cuda.py", "kernels.cu", tunable={"TILE_M": (16,), "TILE_N": (64,), "TILE_K": (16, 64)}
        ),
        Implementation("with_triton.py", tunable={"BLOCK_N": (16,), "BLOCK_K": (16, 64), "num_stages": (2,)}),
    ],
    max_work=2**18,
)
