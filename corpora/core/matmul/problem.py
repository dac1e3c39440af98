"""alpha * A @ B + beta * C in full float32, for matrices with any strides."""

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(a, b, c, alpha, beta):
    return alpha * (a @ b) + beta * c


problem = Problem(
    name="matmul",
    dims={"M": Dim(1, 8192, tile=32), "N": Dim(1, 8192, tile=32), "K": Dim(1, 8192, tile=16)},
    inputs={
        "a": Tensor("M K", Range(-1000, 1000)),
        "b": Tensor("K N", Range(-100, 100)),
        "c": Tensor("M N", Range(-100000, 100000)),
        "alpha": Tensor("", Range(-2, 2)),
        "beta": Tensor("", Range(-2, 2)),
    },
    outputs={"out": Tensor("M N")},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"TILE": (64,), "DEPTH": (8, 32)}),
        Implementation("with_triton.py", tunable={"BLOCK_M": (16,), "BLOCK_K": (32,), "GROUP_M": (4,)}),
    ],
    max_work=2**17,
)
