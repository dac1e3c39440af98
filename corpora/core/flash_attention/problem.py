"""Causal attention in which G query heads share each key head, and the log-sum-exp of each row's scores."""

import torch

from mutkern import Dim, Implementation, Precision, Problem, Range, Tensor


def reference(q, k, v):
    group, length = q.shape[1] // k.shape[1], q.shape[2]
    k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    scores = q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5
    scores = scores.masked_fill(torch.ones(length, length, dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(dim=-1) @ v, scores.logsumexp(dim=-1)


problem = Problem(
    name="flash_attention",
    dims={"H": Dim(1, 16), "G": Dim(1, 8), "T": Dim(1, 16384, tile=32), "B": Dim(1, 64)},
    inputs={
        "q": Tensor("B H*G T 32", Range(-5, 5), dtype=torch.float16, contiguous=True),
        "k": Tensor("B H T 32", Range(-5, 5), dtype=torch.float16, contiguous=True),
        "v": Tensor("B H T 32", Range(-1000, 1000), dtype=torch.float16, contiguous=True),
    },
    outputs={"o": Tensor("B H*G T 32", dtype=torch.float16), "lse": Tensor("B H*G T")},
    reference=reference,
    precision=Precision("float16"),
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"QUERIES": (16, 64), "KEYS": (8, 32)}),
        Implementation("with_triton.py", tunable={"BLOCK_M": (16,), "BLOCK_N": (32,), "num_warps": (4,)}),
    ],
    max_work=480,
)
