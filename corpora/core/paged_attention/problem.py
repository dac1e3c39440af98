"""Attention of one new query to the last `window` tokens of its sequence, which lie in pages of 16."""

import torch

from mutkern import Dim, Implementation, Integers, Problem, Range, Tensor


def reference(q, k_cache, v_cache, block_table, lengths, window):
    k, v = k_cache[block_table.long()].flatten(1, 2), v_cache[block_table.long()].flatten(1, 2)
    age = lengths[:, None, None] - 1 - torch.arange(k.shape[1])
    scores = torch.einsum("bhd,bthd->bht", q, k) * q.shape[-1] ** -0.5
    scores = scores.masked_fill((age < 0) | (age >= window), -torch.inf)
    return torch.einsum("bht,bthd->bhd", scores.softmax(dim=-1), v)


problem = Problem(
    name="paged_attention",
    dims={
        "P": Dim(1, 65536, tile=2),  # pages in the cache: no kernel tiles them, but there should be several
        "B": Dim(1, 256),
        "S": Dim(1, 2048, tile=4),  # pages in a row of the block table
        "D": Dim(32, 128, tile=32, multiple_of=8),
        "H": Dim(1, 64),
    },
    inputs={
        "q": Tensor("B H D", Range(-4, 4), dtype=torch.bfloat16),
        "k_cache": Tensor("P 16 H D", Range(-4, 4), dtype=torch.bfloat16, contiguous=True),
        "v_cache": Tensor("P 16 H D", Range(-1000, 1000), dtype=torch.bfloat16, contiguous=True),
        "block_table": Tensor("B S", Integers(0, "P-1"), dtype=torch.int32),
        "lengths": Tensor("B", Integers(1, "16*S"), dtype=torch.int32),
        "window": Tensor("", Integers(1, "16*S"), dtype=torch.int32),
    },
    outputs={"o": Tensor("B H D", dtype=torch.bfloat16)},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"WARPS": (2, 8)}),
        Implementation("with_triton.py", tunable={"BLOCK_N": (8, 32), "num_warps": (2,)}),
    ],
    max_work=12000,
)
