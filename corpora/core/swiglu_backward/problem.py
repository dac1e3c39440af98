"""The gradients of silu(gate) * up, with the activation recomputed from the gate."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(dy, gate, up):
    sigmoid = torch.sigmoid(gate)
    slope = sigmoid * (1 + gate * torch.sigmoid(-gate))
    return dy * up * slope, dy * gate * sigmoid


problem = Problem(
    name="swiglu_backward",
    dims={"M": Dim(1, 4096), "D": Dim(1, 16384, tile=256)},
    inputs={
        "dy": Tensor("M D", Range(-100, 100), dtype=torch.bfloat16, contiguous=True),
        "gate": Tensor("M D", Range(-100, 100), dtype=torch.bfloat16, contiguous=True),
        "up": Tensor("M D", Range(-100, 100), dtype=torch.bfloat16, contiguous=True),
    },
    outputs={"dgate": Tensor("M D", dtype=torch.bfloat16), "dup": Tensor("M D", dtype=torch.bfloat16)},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"THREADS": (64, 256)}),
        Implementation("with_triton.py", tunable={"BLOCK": (128, 512), "num_warps": (4,)}),
    ],
    max_work=2**14,
)
