import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(x, bias, alpha, relu, dtype):
    y = alpha * x if bias is None else alpha * x + bias
    return y.relu() if relu else y


problem = Problem(
    name="scale_add",
    dims={"M": Dim(1, 16), "N": Dim(1, 1024, tile=128)},
    inputs={
        "x": Tensor("M N", Range(-100, 100), dtype_of="dtype", contiguous=True),
        "bias": Tensor("N", Range(-100, 100), dtype_of="x", optional=True, contiguous=True),
        "alpha": Tensor("", Range(-2, 2)),
    },
    arguments={"relu": (False, True), "dtype": (torch.float32, torch.float16)},
    outputs={"x": Tensor("M N", updates="x")},
    reference=reference,
    implementations=[Implementation("op.py")],
)
