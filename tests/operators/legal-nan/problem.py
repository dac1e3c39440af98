import torch

from mutkern import Custom, Dim, Implementation, Problem, Tensor

problem = Problem(
    name="nan_through_clamp",
    dims={"N": Dim(1, 128, tile=32)},
    inputs={"x": Tensor("N", Custom(lambda u: torch.where(u < -0.98, torch.nan, u * 4)))},
    outputs={"y": Tensor("N")},
    reference=lambda x: x.clamp_min(0.5),
    implementations=[Implementation("clamp.py")],
    max_work=2**7,
)
