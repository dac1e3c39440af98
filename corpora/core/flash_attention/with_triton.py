import math

import torch
import triton
import triton.language as tl

BLOCK_M = 32
BLOCK_N = 16
LN2 = tl.constexpr(0.6931471805599453)


@triton.jit(do_not_specialize=["heads", "group", "T"])
def flash_attention(
    q, k, v, o, lse, heads, group, T, scale, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
):
    batch = tl.program_id(2).to(tl.int64)
    head = batch * heads + tl.program_id(1)
    kv_head = batch * (heads // group) + tl.program_id(1) // group
    first_row = tl.program_id(0) * BM
    rows = first_row + tl.arange(0, BM)
    channels = tl.arange(0, D)
    cells = (head * T + rows[:, None]) * D + channels[None, :]
    queries = tl.load(q + cells, mask=rows[:, None] < T, other=0.0)
    k += kv_head * T * D
    v += kv_head * T * D

    acc = tl.zeros((BM, D), dtype=tl.float32)
    top = tl.full((BM,), -float("inf"), dtype=tl.float32)
    total = tl.zeros((BM,), dtype=tl.float32)
    for start in range(0, tl.minimum(first_row + BM, T), BN):
        tokens = start + tl.arange(0, BN)
        kv_cells = tokens[:, None] * D + channels[None, :]
        keys = tl.load(k + kv_cells, mask=tokens[:, None] < T, other=0.0)
        values = tl.load(v + kv_cells, mask=tokens[:, None] < T, other=0.0)
        scores = tl.dot(queries, tl.trans(keys)) * scale
        scores = tl.where(tokens[None, :] <= rows[:, None], scores, -float("inf"))

        # Every row sees key 0, so the maximum is finite from the first tile on.
        new_top = tl.maximum(top, tl.max(scores, axis=1))
        rescale = tl.exp2(top - new_top)
        weights = tl.exp2(scores - new_top[:, None])
        total = total * rescale + tl.sum(weights, axis=1)
        acc = acc * rescale[:, None] + tl.dot(weights.to(tl.float16), values)
        top = new_top

    tl.store(o + cells, (acc / total[:, None]).to(tl.float16), mask=rows[:, None] < T)
    tl.store(lse + head * T + rows, (top + tl.log2(total)) * LN2, mask=rows < T)


def kernel(q, k, v):
    B, heads, T, D = q.shape
    group = heads // k.shape[1]
    o = torch.empty_like(q)
    lse = torch.empty((B, heads, T), dtype=torch.float32, device=q.device)
    scale = D**-0.5 * math.log2(math.e)  # scores are in base 2
    grid = (triton.cdiv(T, BLOCK_M), heads, B)
    args = (q, k, v, o, lse, heads, group, T, scale)
    flash_attention[grid](*args, D=D, BM=BLOCK_M, BN=BLOCK_N, num_warps=2, num_stages=1)
    return o, lse
