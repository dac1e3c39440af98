"""Attention in which row i sees the keys before limits[i], and a bias of -inf hides any other.

The limits never fall, as with causal or chunked masks. A row that sees no key gives zeros, and a
log-sum-exp of -inf. Each of the G key heads serves H / G query heads.
"""

import math

import torch

from mutkern import Dim, Implementation, Integers, Problem, Range, Tensor


def reference(q, k, v, limits, bias=None, return_lse=True):
    k, v = (x.repeat_interleave(len(q) // len(x), dim=0) for x in (k, v))
    scores = q @ k.mT / 4 + (0 if bias is None else bias)
    scores = scores.masked_fill(torch.arange(k.shape[1]) >= limits[:, None], -math.inf)
    return scores.softmax(dim=-1).nan_to_num(0.0) @ v, scores.logsumexp(dim=-1)


problem = Problem(
    name="masked_attention",
    dims={"H": Dim(1, 32, tile=2), "M": Dim(1, 1024, tile=4), "N": Dim(0, 4096, tile=16), "G": Dim(1, 8)},
    where=lambda H, G: H % G == 0,
    inputs={
        "q": Tensor("H M 16", Range(-5, 5), contiguous=True),
        "k": Tensor("G N 16", Range(-5, 5), contiguous=True),
        "v": Tensor("G N 16", Range(-100, 100), contiguous=True),
        "limits": Tensor(
            "M", Integers(0, "N"), dtype=torch.int32, structure=lambda x: x.sort().values, contiguous=True
        ),
        "bias": Tensor("M N", Range(-50, 50), non_finite=(-math.inf,), optional=True),
    },
    arguments={"return_lse": (True, False)},
    outputs={"o": Tensor("H M 16"), "lse": Tensor("H M", non_finite=(-math.inf,), when="return_lse")},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"ROWS": (2, 8), "KEYS": (8, 32)}),
        Implementation("with_triton.py", tunable={"BLOCK_M": (2,), "BLOCK_N": (8, 32)}),
    ],
    max_work=2**11,
)
