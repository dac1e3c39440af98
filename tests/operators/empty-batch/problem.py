import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(x):
    d = x.shape[1] // 2
    return torch.nn.functional.silu(x[:, :d]) * x[:, d:]


problem = Problem(
    name="empty_batch",
    dims={"T": Dim(0, 16), "D": Dim(1, 128, tile=32)},
    inputs={"x": Tensor("T 2*D", Range(-10, 10))},
    outputs={"y": Tensor("T D")},
    reference=reference,
    implementations=[Implementation("gate.py", "gate.cu")],
    max_work=2**10,
)
