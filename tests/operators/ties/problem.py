import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor


def score_at(indices, x):
    if ((indices < 0) | (indices >= x.shape[-1])).any():
        raise ValueError("an index is out of range")
    return x.gather(-1, indices[:, None])[:, 0]


problem = Problem(
    name="topk_ties",
    dims={"M": Dim(1, 16), "N": Dim(1, 256, tile=64)},
    inputs={"x": Tensor("M N", Range(-8, 8), dtype=torch.bfloat16)},
    outputs={"indices": Tensor("M", dtype=torch.int64, compare_by=score_at)},
    reference=lambda x: x.argmax(-1),
    implementations=[Implementation("best.py", tunable={"BLOCK": (16, 32, 128)})],
    max_work=2**9,
)
