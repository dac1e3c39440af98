import torch

from mutkern import Custom, Dim, Implementation, Problem, Range, Tensor

LSE = Custom(lambda u: torch.where(u < -0.5, -torch.inf, u * 20))  # -inf: that side saw no keys


def reference(a, a_lse, b, b_lse):
    weights = torch.stack([a_lse, b_lse]).softmax(0).nan_to_num(0.0)
    return weights[0, :, None] * a + weights[1, :, None] * b, torch.logaddexp(a_lse, b_lse)


problem = Problem(
    name="both_lse_minus_inf",
    dims={"M": Dim(1, 32), "D": Dim(1, 32)},
    inputs={
        "a": Tensor("M D", Range(-10, 10)),
        "a_lse": Tensor("M", LSE),
        "b": Tensor("M D", Range(-10, 10)),
        "b_lse": Tensor("M", LSE),
    },
    outputs={"out": Tensor("M D"), "lse": Tensor("M")},
    reference=reference,
    implementations=[Implementation("merge.py")],
    max_work=2**9,
)
