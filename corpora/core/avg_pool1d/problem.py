"""The mean of windows of 7, with a stride of 2 and padding of 3 that the divisor does not count."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(x):
    return torch.nn.functional.avg_pool1d(x, 7, stride=2, padding=3, count_include_pad=False)


problem = Problem(
    name="avg_pool1d",
    dims={"B": Dim(1, 64), "L": Dim(1, 65536, tile=128), "C": Dim(1, 2048)},
    inputs={"x": Tensor("B C L", Range(-100000, 100000))},
    outputs={"y": Tensor("B C cdiv(L,2)")},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"THREADS": (32, 128)}),
        Implementation("with_triton.py", tunable={"BLOCK": (32, 128), "num_warps": (4,)}),
    ],
    max_work=2**14,
)
