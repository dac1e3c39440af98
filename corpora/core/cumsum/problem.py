"""The inclusive running sum along each row."""

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(x):
    return x.cumsum(dim=-1)


problem = Problem(
    name="cumsum",
    dims={"M": Dim(1, 512), "N": Dim(1, 65536, tile=128)},
    inputs={"x": Tensor("M N", Range(-1000, 1000))},
    outputs={"y": Tensor("M N")},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"THREADS": (32, 64, 256)}),
        Implementation("with_triton.py", tunable={"BLOCK": (64, 256), "num_warps": (2,)}),
    ],
    max_work=2**14,
)
