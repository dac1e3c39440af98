import torch
import triton
import triton.language as tl

BLOCK_N = 16


@triton.jit(
    do_not_specialize=["H", "table_stride", "D"],
    do_not_specialize_on_alignment=["q", "block_table", "lengths", "window"],
)
def paged_attention(
    q,
    k_cache,
    v_cache,
    block_table,
    lengths,
    window,
    o,
    H,
    D,
    table_stride,
    scale,
    PAGE: tl.constexpr,
    BN: tl.constexpr,
    BD: tl.constexpr,
):
    head = tl.program_id(0)
    batch = tl.program_id(1)
    channels = tl.arange(0, BD)
    in_head = channels < D
    length = tl.load(lengths + batch)
    oldest = tl.maximum(length - tl.load(window), 0)
    query = tl.load(q + (batch * H + head) * D + channels, mask=in_head, other=0.0).to(tl.float32) * scale

    acc = tl.zeros((BD,), dtype=tl.float32)
    top = -float("inf")
    total = 0.0
    for start in range(oldest // BN * BN, length, BN):
        tokens = start + tl.arange(0, BN)
        visible = (tokens >= oldest) & (tokens < length)
        blocks = tl.load(block_table + batch * table_stride + tokens // PAGE, mask=visible, other=0)
        slots = blocks.to(tl.int64) * PAGE + tokens % PAGE
        cells = (slots[:, None] * H + head) * D + channels[None, :]
        # Slots outside the window may hold anything, and a weight of zero would not cancel a NaN.
        readable = visible[:, None] & in_head[None, :]
        keys = tl.load(k_cache + cells, mask=readable, other=0.0).to(tl.float32)
        values = tl.load(v_cache + cells, mask=readable, other=0.0).to(tl.float32)
        scores = tl.where(visible, tl.sum(keys * query[None, :], axis=1), -float("inf"))

        new_top = tl.maximum(top, tl.max(scores, axis=0))
        rescale = tl.exp(top - new_top)
        weights = tl.exp(scores - new_top)
        total = total * rescale + tl.sum(weights, axis=0)
        acc = acc * rescale + tl.sum(weights[:, None] * values, axis=0)
        top = new_top
    tl.store(o + (batch * H + head) * D + channels, (acc / total).to(tl.bfloat16), mask=in_head)


def kernel(q, k_cache, v_cache, block_table, lengths, window):
    B, H, D = q.shape
    q, block_table, lengths = q.contiguous(), block_table.contiguous(), lengths.contiguous()
    o = torch.empty_like(q)
    scale = D**-0.5
    args = (q, k_cache, v_cache, block_table, lengths, window, o, H, D, block_table.shape[1], scale)
    page, width = k_cache.shape[1], triton.next_power_of_2(D)
    paged_attention[(H, B)](*args, PAGE=page, BN=BLOCK_N, BD=width, num_warps=4)
    return o
