import torch

from mutkern import Dim, Implementation, Integers, Problem, Range, Tensor

problem = Problem(
    name="index_dtype",
    dims={"V": Dim(1, 32), "N": Dim(1, 96, tile=32)},
    inputs={
        "table": Tensor("V", Range(-5, 5), contiguous=True),
        "indices": Tensor("N", Integers(0, "V-1"), dtypes=(torch.int64, torch.int32), contiguous=True),
    },
    outputs={"out": Tensor("N")},
    reference=lambda table, indices: table[indices.long()],
    implementations=[Implementation("pick.py", "pick.cu")],
    max_work=2**11,
)
