"""Solves (I + L) x = b for R right-hand sides, where L is the part of a matrix below its diagonal."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(a, b):
    return torch.linalg.solve_triangular(a.tril(-1), b, upper=False, unitriangular=True)


problem = Problem(
    name="triangular_solve",
    dims={"B": Dim(1, 16384, tile=2), "N": Dim(1, 32, tile=16), "R": Dim(1, 256, tile=4)},
    inputs={"a": Tensor("B N N", Range(-0.25, 0.25)), "b": Tensor("B N R", Range(-1000, 1000))},
    outputs={"x": Tensor("B N R")},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"WARPS": (1, 4), "SIDES": (2, 8)}),
        Implementation("with_triton.py", tunable={"BLOCK_N": (32,), "BLOCK_R": (8,), "num_warps": (4,)}),
    ],
    max_work=2**11,
)
