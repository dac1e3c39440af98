"""The largest value in each row, and an index at which it occurs."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(x):
    return tuple(x.max(dim=-1))


def value_at(indices, x):
    if ((indices < 0) | (indices >= x.shape[-1])).any():
        raise ValueError("an index is out of range")
    return x.gather(-1, indices[:, None])[:, 0]


problem = Problem(
    name="argmax",
    dims={"M": Dim(1, 512), "N": Dim(1, 2**18, tile=128)},
    inputs={"x": Tensor("M N", Range(-65504, 65504), dtype=torch.float16)},
    outputs={
        "values": Tensor("M", dtype=torch.float16),
        "indices": Tensor("M", dtype=torch.int64, compare_by=value_at),
    },
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"THREADS": (64, 256)}),
        Implementation("with_triton.py", tunable={"BLOCK": (64, 256), "num_warps": (2,)}),
    ],
    max_work=2**14,
)
