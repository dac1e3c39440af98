"""Rotary embedding of the two halves of each head, by tables that differ between batch items."""

import torch

from mutkern import Dim, Implementation, Integers, Problem, Range, Tensor


def reference(x, cos, sin, positions):
    batch = torch.arange(len(x))[:, None]
    cos, sin = cos[batch, positions.long(), None], sin[batch, positions.long(), None]
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)


problem = Problem(
    name="rope",
    dims={
        "H": Dim(1, 128, tile=4),
        "B": Dim(1, 32),
        "T": Dim(1, 8192),
        "D": Dim(2, 128, tile=16, multiple_of=2),  # half of a head
        "P": Dim(2, 32768),
    },
    inputs={
        "x": Tensor("B T H 2*D", Range(-1000, 1000), dtype=torch.bfloat16, contiguous=True),
        "cos": Tensor("B P D", Range(-1, 1)),
        "sin": Tensor("B P D", Range(-1, 1)),
        "positions": Tensor("B T", Integers(0, "P-1"), dtype=torch.int32),
    },
    outputs={"y": Tensor("B T H 2*D", dtype=torch.bfloat16)},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"THREADS": (32, 128)}),
        Implementation("with_triton.py", tunable={"BLOCK_H": (2, 8), "BLOCK_D": (32,), "num_warps": (2,)}),
    ],
    max_work=2**14,
)
