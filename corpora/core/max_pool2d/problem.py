"""The maximum of 3x3 windows, with a stride of 2 and one pixel of padding."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(x):
    return torch.nn.functional.max_pool2d(x, 3, stride=2, padding=1)


problem = Problem(
    name="max_pool2d",
    dims={"B": Dim(1, 32), "H": Dim(1, 1024, tile=8), "W": Dim(1, 1024, tile=32), "C": Dim(1, 512)},
    inputs={"x": Tensor("B C H W", Range(-60000, 60000), dtype=torch.float16)},
    outputs={"y": Tensor("B C cdiv(H,2) cdiv(W,2)", dtype=torch.float16)},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"TILE_H": (2, 8), "TILE_W": (8,)}),
        Implementation("with_triton.py", tunable={"BLOCK_H": (8,), "BLOCK_W": (8,), "num_warps": (1,)}),
    ],
    max_work=2**14,
)
