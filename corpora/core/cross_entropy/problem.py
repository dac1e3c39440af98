"""Each row's cross-entropy with label smoothing; a row with the ignored label has no loss."""

import torch

from mutkern import Dim, Implementation, Integers, Problem, Range, Tensor

IGNORE_INDEX = -100
SMOOTHING = 0.1


def reference(logits, labels):
    return torch.nn.functional.cross_entropy(
        logits, labels, ignore_index=IGNORE_INDEX, reduction="none", label_smoothing=SMOOTHING
    )


problem = Problem(
    name="cross_entropy",
    dims={"M": Dim(1, 512), "V": Dim(2, 2**18, tile=128)},
    inputs={
        "logits": Tensor("M V", Range(-100, 100), dtype=torch.bfloat16),
        "labels": Tensor("M", Integers(0, "V-1", padding=IGNORE_INDEX), dtype=torch.int64),
    },
    outputs={"loss": Tensor("M")},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"THREADS": (32, 128)}),
        Implementation("with_triton.py", tunable={"BLOCK": (64, 256), "num_warps": (2,)}),
    ],
    max_work=2**14,
)
