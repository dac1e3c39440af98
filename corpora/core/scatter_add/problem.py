"""A copy of a matrix with rows added to it at given indices, which may repeat."""

import torch

from mutkern import Dim, Implementation, Integers, Problem, Range, Tensor


def reference(base, indices, rows):
    return base.index_add(0, indices.long(), rows)


problem = Problem(
    name="scatter_add",
    dims={
        "R": Dim(1, 2**20, tile=4),  # no kernel tiles it, but most inputs should have several rows
        "N": Dim(1, 65536, tile=8),
        "D": Dim(1, 4096, tile=32),
    },
    inputs={
        "base": Tensor("R D", Range(-100000, 100000)),
        "indices": Tensor("N", Integers(0, "R-1"), dtype=torch.int32),
        "rows": Tensor("N D", Range(-100000, 100000)),
    },
    outputs={"out": Tensor("R D")},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"WARPS": (2, 4)}),
        Implementation("with_triton.py", tunable={"BLOCK_N": (4, 16), "BLOCK_D": (16,), "num_warps": (4,)}),
    ],
    max_work=2**13,
)
