"""The gradient of each row's cross-entropy of logits capped by tanh; zero for the ignored label."""

import torch

from mutkern import Dim, Implementation, Integers, Problem, Range, Tensor

IGNORE_INDEX = -100
SOFTCAP = 30.0


def reference(dloss, logits, labels):
    squashed = torch.tanh(logits / SOFTCAP)
    is_label = torch.arange(logits.shape[-1]) == labels[:, None]
    others = torch.softmax(SOFTCAP * squashed, dim=-1).masked_fill(is_label, 0)
    error = torch.where(is_label, -others.sum(dim=-1, keepdim=True), others)
    return (dloss * (labels != IGNORE_INDEX))[:, None] * error / torch.cosh(logits / SOFTCAP).square()


problem = Problem(
    name="cross_entropy_backward",
    dims={"M": Dim(1, 512), "V": Dim(2, 2**18, tile=128)},
    inputs={
        "dloss": Tensor("M", Range(-1000, 1000)),
        "logits": Tensor("M V", Range(-2000, 2000), dtype=torch.float16),
        "labels": Tensor("M", Integers(0, "V-1", padding=IGNORE_INDEX), dtype=torch.int64),
    },
    outputs={"dlogits": Tensor("M V", dtype=torch.float16)},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"THREADS": (32, 128)}),
        Implementation("with_triton.py", tunable={"BLOCK": (64, 256), "num_warps": (2,)}),
    ],
    max_work=2**14,
)
