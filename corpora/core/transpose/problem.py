"""Transposes each matrix of a batch, into new contiguous memory."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(x):
    return x.transpose(1, 2).contiguous()


problem = Problem(
    name="transpose",
    dims={"B": Dim(1, 64), "M": Dim(1, 8192, tile=32), "N": Dim(1, 8192, tile=32)},
    inputs={"x": Tensor("B M N", Range(-60000, 60000), dtype=torch.float16)},
    outputs={"y": Tensor("B N M", dtype=torch.float16)},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"TILE": (16,), "ROWS": (2, 8)}),
        Implementation("with_triton.py", tunable={"BLOCK_M": (16,), "BLOCK_N": (16,), "num_warps": (2,)}),
    ],
    max_work=2**15,
)
