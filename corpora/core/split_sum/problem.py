"""The sums of a few very long rows, each split among several blocks."""

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(x):
    return x.sum(dim=-1)


problem = Problem(
    name="split_sum",
    dims={"M": Dim(1, 64), "N": Dim(1, 2**24, tile=256)},
    inputs={"x": Tensor("M N", Range(-1000, 1000))},
    outputs={"sums": Tensor("M")},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"THREADS": (32, 128), "MAX_SPLITS": (3, 16)}),
        Implementation("with_triton.py", tunable={"BLOCK": (32, 128), "MAX_SPLITS": (4, 16)}),
    ],
    max_work=2**17,
)
