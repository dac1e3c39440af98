"""An int8 product with a transposed matrix, scaled for each row and column, plus a bias, in bfloat16."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(a, b, row_scale, column_scale, bias):
    return (a.double() @ b.double().T) * row_scale[:, None] * column_scale + bias


problem = Problem(
    name="matmul_int8",
    dims={
        "M": Dim(1, 16384, tile=32),
        "N": Dim(1, 16384, tile=16),
        "K": Dim(16, 16384, tile=64, multiple_of=16),
    },
    inputs={
        "a": Tensor("M K", Range(-128, 127), dtype=torch.int8, contiguous=True),
        "b": Tensor("N K", Range(-128, 127), dtype=torch.int8, contiguous=True),
        "row_scale": Tensor("M", Range(1e-4, 1), contiguous=True),
        "column_scale": Tensor("N", Range(1e-5, 0.1), contiguous=True),
        "bias": Tensor("N", Range(-100, 100), dtype=torch.bfloat16, contiguous=True),
    },
    outputs={"c": Tensor("M N", dtype=torch.bfloat16)},
    reference=reference,
    implementations=[
        Implementation(
            "with_cuda.py", "kernels.cu", tunable={"TILE_M": (16,), "TILE_N": (32,), "TILE_K": (32, 128)}
        ),
        Implementation("with_triton.py", tunable={"BLOCK_M": (16,), "BLOCK_N": (32,), "BLOCK_K": (32,)}),
    ],
    max_work=2**18,
)
