"""The gradient of a row softmax, from its output y and the gradient of that."""

from mutkern import Custom, Dim, Implementation, Problem, Range, Tensor


def probabilities(amplitudes):
    squares = amplitudes * amplitudes
    weights = squares * squares + 1e-12
    return weights / weights.cumsum(dim=-1)[..., -1:]


def reference(dy, y):
    return y * (dy - (dy * y).sum(dim=-1, keepdim=True))


problem = Problem(
    name="softmax_backward",
    dims={"M": Dim(1, 256), "N": Dim(1, 1024, tile=128)},
    inputs={"dy": Tensor("M N", Range(-100, 100)), "y": Tensor("M N", Custom(probabilities))},
    outputs={"dx": Tensor("M N")},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"THREADS": (32, 64, 256)}),
        Implementation("with_triton.py", tunable={"num_warps": (1, 4)}),
    ],
    max_work=2**13,
)
