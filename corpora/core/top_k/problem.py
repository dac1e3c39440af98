"""The four largest scores of each row, from the largest down, and their indices. Ties may go either way."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(scores):
    return tuple(scores.topk(4, dim=-1))


def chosen_scores(indices, scores):
    if ((indices < 0) | (indices >= scores.shape[-1])).any():
        raise ValueError("an index is out of range")
    if (indices.sort(dim=-1).values.diff(dim=-1) == 0).any():
        raise ValueError("an index occurs twice in a row")
    return scores.double().gather(-1, indices.long())


problem = Problem(
    name="top_k",
    dims={"M": Dim(1, 16384, tile=2), "N": Dim(4, 262144, tile=64)},
    inputs={"scores": Tensor("M N", Range(-100000, 100000))},
    outputs={"values": Tensor("M 4"), "indices": Tensor("M 4", dtype=torch.int32, compare_by=chosen_scores)},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"WARPS": (1, 4)}),
        Implementation("with_triton.py", tunable={"BLOCK": (32, 128), "num_warps": (2,)}),
    ],
    max_work=2**12,
)
