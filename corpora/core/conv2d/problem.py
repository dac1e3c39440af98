"""A 3x3 convolution from C channels to F, with one pixel of zero padding."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(x, weight):
    return torch.nn.functional.conv2d(x, weight, padding=1)


problem = Problem(
    name="conv2d",
    dims={
        "H": Dim(1, 256, tile=4),
        "B": Dim(1, 32),
        "C": Dim(1, 512),
        "F": Dim(1, 512, tile=8),
        "W": Dim(1, 256, tile=8),
    },
    inputs={"x": Tensor("B C H W", Range(-1000, 1000)), "weight": Tensor("F C 3 3", Range(-100, 100))},
    outputs={"y": Tensor("B F H W")},
    reference=reference,
    implementations=[
        Implementation(
            "with_cuda.py", "kernels.cu", tunable={"TILE_H": (8,), "TILE_W": (16,), "FILTERS": (4,)}
        ),
        Implementation(
            "with_triton.py", tunable={"BLOCK_PIXELS": (16,), "BLOCK_K": (32,), "num_warps": (4,)}
        ),
    ],
    max_work=2**14,
)
