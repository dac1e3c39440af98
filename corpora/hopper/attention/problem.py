"""Causal attention in which G query heads share each key head, and the log-sum-exp of each row's scores."""

import torch

from mutkern import Dim, Implementation, Precision, Problem, Range, Tensor


def reference(q, k, v):
    group, length = q.shape[0] // k.shape[0], q.shape[1]
    k, v = k.repeat_interleave(group, dim=0), v.repeat_interleave(group, dim=0)
    scores = q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5
    scores = scores.masked_fill(torch.ones(length, length, dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(dim=-1) @ v, scores.logsumexp(dim=-1)


problem = Problem(
    name="hopper_attention",
    dims={"H": Dim(1, 64), "G": Dim(1, 8), "T": Dim(1, 16384, tile=128)},
    inputs={
        "q": Tensor("H*G T 64", Range(-5, 5), dtype=torch.float16, contiguous=True),
        "k": Tensor("H T 64", Range(-5, 5), dtype=torch.float16, contiguous=True),
        "v": Tensor("H T 64", Range(-1000, 1000), dtype=torch.float16, contiguous=True),
    },
    outputs={"o": Tensor("H*G T 64", dtype=torch.float16), "lse": Tensor("H*G T")},
    reference=reference,
    precision=Precision("float16"),
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"STAGES": (1, 3)}),
        Implementation("with_triton.py", tunable={"BLOCK_N": (32,), "num_stages": (3,)}),
        Implementation("with_gluon.py", tunable={"BLOCK_N": (32,), "STAGES": (3,)}),
    ],
    max_work=640,
    capability=90,
)
