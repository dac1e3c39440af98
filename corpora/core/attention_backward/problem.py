"""The gradients of attention without a mask, given each query's log-sum-exp and delta = sum(o * do).

These two are free inputs, so a row's weights need not add up to 1.
"""

import torch

from mutkern import Dim, Implementation, Precision, Problem, Range, Tensor


def reference(q, k, v, do, lse, delta):
    scale = q.shape[-1] ** -0.5
    p = torch.exp(q @ k.mT * scale - lse[..., None])
    ds = p * (do @ v.mT - delta[..., None]) * scale
    return ds @ k, ds.mT @ q, p.mT @ do


problem = Problem(
    name="attention_backward",
    dims={"H": Dim(1, 256), "T": Dim(1, 8192, tile=16), "S": Dim(1, 8192, tile=16)},
    inputs={  # scores reach 8, so no weight is above exp(3)
        "q": Tensor("H T 16", Range(-2, 2), dtype=torch.float16, contiguous=True),
        "k": Tensor("H S 16", Range(-1, 1), dtype=torch.float16, contiguous=True),
        "v": Tensor("H S 16", Range(-2, 2), dtype=torch.float16, contiguous=True),
        "do": Tensor("H T 16", Range(-4, 4), dtype=torch.float16, contiguous=True),
        "lse": Tensor("H T", Range(5, 10), contiguous=True),
        "delta": Tensor("H T", Range(-16, 16), contiguous=True),
    },
    outputs={
        "dq": Tensor("H T 16", dtype=torch.float16),
        "dk": Tensor("H S 16", dtype=torch.float16),
        "dv": Tensor("H S 16", dtype=torch.float16),
    },
    reference=reference,
    precision=Precision("float16"),
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"QUERIES": (8, 32), "KEYS": (8, 32)}),
        Implementation("with_triton.py", tunable={"BLOCK_M": (32,), "BLOCK_N": (32,)}),
    ],
    max_work=2**13,
)
