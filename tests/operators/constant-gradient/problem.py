from mutkern import Dim, Implementation, Problem, Range, Tensor

problem = Problem(
    name="per_token_grad",
    dims={"M": Dim(1, 16), "N": Dim(1, 32)},
    inputs={"x": Tensor("M N", Range(-5, 5)), "upstream": Tensor("M", Range(-5, 5))},
    outputs={"dx": Tensor("M N")},
    reference=lambda x, upstream: x * upstream[:, None],
    implementations=[Implementation("back.py")],
    max_work=2**9,
)
