"""Merges the outputs and log-sum-exps of attention over S splits of the keys into those over all keys."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(partial, partial_lse):
    ordered = partial_lse.sort(dim=0, descending=True).values
    lse = ordered[0] + (ordered[1:] - ordered[0]).exp().sum(dim=0).log1p()  # exact near 0 too
    return (partial_lse.softmax(dim=0)[..., None] * partial).sum(dim=0), lse


problem = Problem(
    name="merge_attention",
    dims={"S": Dim(1, 32, tile=2), "M": Dim(1, 65536, tile=4), "D": Dim(2, 512, tile=64, multiple_of=2)},
    inputs={
        "partial": Tensor("S M D", Range(-1000, 1000), dtype=torch.bfloat16, contiguous=True),
        "partial_lse": Tensor("S M", Range(-100, 100)),
    },
    outputs={"o": Tensor("M D", dtype=torch.bfloat16), "lse": Tensor("M")},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"WARPS": (1, 2, 8)}),
        Implementation("with_triton.py", tunable={"ROWS": (2, 8), "BLOCK": (32, 128)}),
    ],
    max_work=2**14,
)
