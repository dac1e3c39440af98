"""Counts in 128 bins of width 1/2, from 0 to 64. A value outside that range counts in the nearest bin."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(x):
    return torch.bincount((x * 2).floor().clamp(0, 127).long(), minlength=128)


problem = Problem(
    name="histogram",
    dims={"N": Dim(1, 2**26, tile=256)},
    inputs={"x": Tensor("N", Range(-100, 100))},
    outputs={"counts": Tensor("128", dtype=torch.int32)},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"THREADS": (32, 128), "CHUNK": (512,)}),
        Implementation("with_triton.py", tunable={"BLOCK": (64,), "CHUNK": (512,), "num_warps": (4,)}),
    ],
    max_work=2**14,
)
