"""Quantisation to float8 e4m3, with a float32 scale for each group of 64 values in a row."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor

FP8_MAX = 448.0
EPS = 1e-4


def reference(x):
    groups = x.unflatten(-1, (-1, 64))
    scale = groups.abs().amax(dim=-1).clamp(min=EPS) / FP8_MAX
    return (groups / scale[..., None]).clamp(-FP8_MAX, FP8_MAX).flatten(-2), scale


problem = Problem(
    name="quantise_fp8",
    dims={"G": Dim(1, 512, tile=4), "M": Dim(1, 131072)},
    inputs={"x": Tensor("M 64*G", Range(-10000, 10000), dtype=torch.bfloat16, contiguous=True)},
    outputs={"q": Tensor("M 64*G", dtype=torch.float8_e4m3fn), "scale": Tensor("M G")},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"WARPS": (2, 8)}),
        Implementation("with_triton.py", tunable={"BLOCK_GROUPS": (2, 8), "num_warps": (1,)}),
    ],
    max_work=2**9,
)
