"""DeepSeek sparse attention: each token attends to its own list of entries in a paged latent cache.

An index is page * S + slot, or -1 for padding, which may be anywhere. A repeated index counts twice.
The values are the latent keys themselves, and lse is in base 2. A token with no entry gets zeros and an
lse of -inf; not being finite, such an input is never a witness.
The contest has H = 16, C = 512, R = 64, S = 64 and K = 2048.
"""

import math

import torch

from mutkern import Dim, Implementation, Integers, Precision, Problem, Range, Tensor


def reference(q_nope, q_pe, ckv_cache, kpe_cache, sparse_indices, sm_scale):
    entries = sparse_indices.long().clamp(min=0)
    ckv, kpe = ckv_cache.flatten(0, 1)[entries], kpe_cache.flatten(0, 1)[entries]
    logits = sm_scale * (q_nope @ ckv.mT + q_pe @ kpe.mT)
    logits = logits.masked_fill(sparse_indices[:, None] < 0, -torch.inf)
    return logits.softmax(-1).nan_to_num(0.0) @ ckv, logits.logsumexp(-1) / math.log(2)


problem = Problem(
    name="dsa_attention",
    dims={
        "S": Dim(1, 64, tile=4),
        "H": Dim(1, 128, tile=16),
        "R": Dim(8, 64, tile=32, multiple_of=8),
        "C": Dim(8, 512, tile=32, multiple_of=8),
        "K": Dim(1, 2048, tile=32),
        "T": Dim(1, 64),
        "P": Dim(1, 16384),
    },
    inputs={
        "q_nope": Tensor("T H C", Range(-6, 6), dtype=torch.bfloat16),
        "q_pe": Tensor("T H R", Range(-6, 6), dtype=torch.bfloat16),
        "ckv_cache": Tensor("P S C", Range(-8, 8), dtype=torch.bfloat16),
        "kpe_cache": Tensor("P S R", Range(-8, 8), dtype=torch.bfloat16),
        "sparse_indices": Tensor("T K", Integers(0, "P*S-1", padding=-1), dtype=torch.int32),
        "sm_scale": Tensor("", Range(0.01, 0.25)),
    },
    outputs={"output": Tensor("T H C", dtype=torch.bfloat16), "lse": Tensor("T H")},
    reference=reference,
    precision=Precision("bfloat16"),
    implementations=[
        Implementation("with_triton.py", tunable={"BLOCK_N": (16, 64), "BLOCK_D": (16,), "BLOCK_H": (32,)}),
    ],
    max_work=5 * 2**24,
)
