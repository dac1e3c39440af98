"""The recurrence h[t] = a[t] * h[t-1] + b[t] in each channel, from an initial state."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(a, b, initial_state):
    span = 1
    while span < a.shape[1]:  # each round doubles the steps that a position has composed
        b = torch.cat([b[:, :span], a[:, span:] * b[:, :-span] + b[:, span:]], dim=1)
        a = torch.cat([a[:, :span], a[:, span:] * a[:, :-span]], dim=1)
        span *= 2
    h = a * initial_state[:, None] + b
    return h, h[:, -1]


problem = Problem(
    name="linear_scan",
    dims={"B": Dim(1, 64), "T": Dim(1, 8192, tile=16), "D": Dim(1, 2048, tile=32)},
    inputs={
        "a": Tensor("B T D", Range(-1, 1)),
        "b": Tensor("B T D", Range(-100, 100)),
        "initial_state": Tensor("B D", Range(-100, 100)),
    },
    outputs={"h": Tensor("B T D"), "final_state": Tensor("B D")},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"WARPS": (2, 8), "STEPS": (3, 8)}),
        Implementation("with_triton.py", tunable={"BLOCK_T": (8, 32), "BLOCK_D": (16,), "num_warps": (4,)}),
    ],
    max_work=2**12,
)
