"""The mean of each bag of table rows. An index of -1 is padding, and a bag with no rows gives zeros."""

import torch

from mutkern import Dim, Implementation, Integers, Offsets, Problem, Range, Tensor


def reference(table, indices, offsets):
    bags = torch.repeat_interleave(offsets.long().diff())
    valid = indices >= 0
    sums = table.new_zeros(len(offsets) - 1, table.shape[1])
    sums.index_add_(0, bags[valid], table[indices[valid].long()])
    return sums / torch.bincount(bags[valid], minlength=len(sums)).clamp(min=1)[:, None]


problem = Problem(
    name="embedding_bag",
    dims={
        "V": Dim(1, 2**22, tile=4),  # no kernel tiles it, but most inputs should have several rows
        "D": Dim(1, 1024, tile=64),
        "B": Dim(1, 16384),
        "N": Dim(1, 65536, tile=32),
    },
    inputs={
        "table": Tensor("V D", Range(-10000, 10000), dtype=torch.float16),
        "indices": Tensor("N", Integers(0, "V-1", padding=-1), dtype=torch.int32),
        "offsets": Tensor("B+1", Offsets("N"), dtype=torch.int32),
    },
    outputs={"out": Tensor("B D", dtype=torch.float16)},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"THREADS": (32, 128)}),
        Implementation("with_triton.py", tunable={"BLOCK_N": (4, 16), "BLOCK_D": (32,)}),
    ],
    max_work=2**16,
)
