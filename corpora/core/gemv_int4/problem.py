"""4-bit weights times a vector. An int32 holds 8 weights, lowest first; 64 share a scale and a zero point."""

import torch

from mutkern import Dim, Implementation, Integers, Problem, Range, Tensor

GROUP = 64


def reference(x, packed, scales, zeros):
    codes = ((packed[..., None] >> torch.arange(0, 32, 4)) & 15).flatten(1)
    groups = torch.arange(len(x)) // GROUP
    return ((codes - zeros[:, groups]) * scales[:, groups]) @ x


problem = Problem(
    name="gemv_int4",
    dims={"N": Dim(1, 32768, tile=4), "K": Dim(8, 8192, tile=512, multiple_of=8)},
    inputs={  # the largest sum, 20 * 15 * 0.025 * 8192, still fits in float16
        "x": Tensor("K", Range(-20, 20), dtype=torch.float16, contiguous=True),
        "packed": Tensor("N K//8", Integers(-(2**31), 2**31 - 1), dtype=torch.int32, contiguous=True),
        "scales": Tensor("N cdiv(K,64)", Range(0, 0.025), dtype=torch.float16, contiguous=True),
        "zeros": Tensor("N cdiv(K,64)", Integers(0, 15), dtype=torch.uint8, contiguous=True),
    },
    outputs={"y": Tensor("N", dtype=torch.float16)},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"WARPS": (2, 8), "SPLITS": (1, 3)}),
        Implementation("with_triton.py", tunable={"ROWS": (2,), "WORDS": (16,), "SPLITS": (1, 4)}),
    ],
    max_work=2**15,
)
