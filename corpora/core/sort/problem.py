"""Each row in ascending order, and the indices that its values came from. Ties may go either way."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(x):
    return tuple(x.sort(dim=-1))


def chosen_values(indices, x):
    if (indices.sort(dim=-1).values != torch.arange(x.shape[-1])).any():
        raise ValueError("a row of indices is not a permutation")
    return x.double().gather(-1, indices.long())


problem = Problem(
    name="sort",
    dims={"M": Dim(1, 65536), "N": Dim(1, 256, tile=64)},
    inputs={"x": Tensor("M N", Range(-100000, 100000))},
    outputs={"values": Tensor("M N"), "indices": Tensor("M N", dtype=torch.int32, compare_by=chosen_values)},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"MIN_PADDED": (128, 256)}),
        Implementation("with_triton.py", tunable={"BLOCK": (512,), "num_warps": (2, 8)}),
    ],
    max_work=2**10,
)
