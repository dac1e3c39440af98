import math

import torch
import triton
import triton.language as tl

BLOCK_M = 64
BLOCK_N = 64
LN2 = tl.constexpr(0.6931471805599453)


@triton.jit(do_not_specialize=["group", "T"])
def attention(q, k, v, o, lse, group, T, scale, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    head = tl.program_id(1).to(tl.int64)
    kv_head = head // group
    # Each descriptor covers one head, so a tile that passes its end is filled with zeros, or cut off.
    q_desc = tl.make_tensor_descriptor(q + head * T * D, [T, D], [D, 1], [BM, D])
    k_desc = tl.make_tensor_descriptor(k + kv_head * T * D, [T, D], [D, 1], [BN, D])
    v_desc = tl.make_tensor_descriptor(v + kv_head * T * D, [T, D], [D, 1], [BN, D])
    o_desc = tl.make_tensor_descriptor(o + head * T * D, [T, D], [D, 1], [BM, D])
    first_row = tl.program_id(0) * BM
    rows = first_row + tl.arange(0, BM)
    queries = q_desc.load([first_row, 0])

    acc = tl.zeros((BM, D), dtype=tl.float32)
    top = tl.full((BM,), -float("inf"), dtype=tl.float32)
    total = tl.zeros((BM,), dtype=tl.float32)
    for start in range(0, tl.minimum(first_row + BM, T), BN):
        tokens = start + tl.arange(0, BN)
        scores = tl.dot(queries, tl.trans(k_desc.load([start, 0]))) * scale
        scores = tl.where(tokens[None, :] <= rows[:, None], scores, -float("inf"))

        # Every row sees key 0, so the maximum is finite from the first tile on.
        new_top = tl.maximum(top, tl.max(scores, axis=1))
        rescale = tl.exp2(top - new_top)
        weights = tl.exp2(scores - new_top[:, None])
        total = total * rescale + tl.sum(weights, axis=1)
        acc = acc * rescale[:, None] + tl.dot(weights.to(tl.float16), v_desc.load([start, 0]))
        top = new_top

    o_desc.store([first_row, 0], (acc / total[:, None]).to(tl.float16))
    tl.store(lse + head * T + rows, (top + tl.log2(total)) * LN2, mask=rows < T)


def kernel(q, k, v):
    heads, T, D = q.shape
    group = heads // k.shape[0]
    o = torch.empty_like(q)
    lse = torch.empty((heads, T), dtype=torch.float32, device=q.device)
    triton.set_allocator(lambda size, alignment, stream: q.new_empty(size, dtype=torch.int8))
    scale = D**-0.5 * math.log2(math.e)  # scores are in base 2
    grid = (triton.cdiv(T, BLOCK_M), heads)
    attention[grid](q, k, v, o, lse, group, T, scale, D, BLOCK_M, BLOCK_N, num_warps=4, num_stages=2)
    return o, lse
