"""In place: the residual becomes x + residual, and x the RMS-normalised sum. A first layer has no residual.

With `unit_offset` the gain is 1 + weight, as in Gemma.
"""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(x, residual, weight, eps=1e-6, unit_offset=False):
    hidden = x if residual is None else x + residual
    gain = 1 + weight if unit_offset else weight
    return hidden * torch.rsqrt(hidden.square().mean(dim=-1, keepdim=True) + eps) * gain, hidden


problem = Problem(
    name="fused_add_rms_norm",
    dims={"M": Dim(0, 512), "N": Dim(1, 8192, tile=128)},
    inputs={
        "x": Tensor("M N", Range(-1000, 1000), dtypes=(torch.bfloat16, torch.float16), contiguous=True),
        "residual": Tensor("M N", Range(-1000, 1000), dtype_of="x", optional=True, contiguous=True),
        "weight": Tensor("N", Range(-10, 10), dtype_of="x", contiguous=True),
    },
    arguments={"eps": (1e-6, 1e-5), "unit_offset": (False, True)},
    outputs={"x": Tensor("M N", updates="x"), "residual": Tensor("M N", updates="residual")},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"THREADS": (32, 128)}),
        Implementation("with_triton.py", tunable={"BLOCK": (64, 256), "num_warps": (2,)}),
    ],
    max_work=2**13,
)
