from mutkern import Dim, Implementation, Problem, Range, Tensor

problem = Problem(
    name="autotune_reset",
    dims={"N": Dim(1, 512, tile=32)},
    inputs={"x": Tensor("N", Range(0, 10))},
    outputs={"total": Tensor("1")},
    reference=lambda x: x.sum()[None],
    implementations=[Implementation("ops.py")],
    max_work=2**9,
)
