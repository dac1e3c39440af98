import torch
import triton
import triton.language as tl

BLOCK_M = 4
BLOCK_N = 16
D = tl.constexpr(16)


@triton.jit(do_not_specialize=["group", "M", "N"], do_not_specialize_on_alignment=["bias"])
def masked_attention(q, k, v, limits, bias, o, lse, group, M, N, BM: tl.constexpr, BN: tl.constexpr):
    head = tl.program_id(1)
    first_row = tl.program_id(0) * BM
    rows = first_row + tl.arange(0, BM)
    channels = tl.arange(0, D)
    cells = (head * M + rows[:, None]) * D + channels[None, :]
    queries = tl.load(q + cells, mask=rows[:, None] < M, other=0.0) * 0.25
    limit = tl.load(limits + rows, mask=rows < M, other=0)

    acc = tl.zeros((BM, D), dtype=tl.float32)
    top = tl.full((BM,), -float("inf"), dtype=tl.float32)
    total = tl.zeros((BM,), dtype=tl.float32)
    end = tl.load(limits + tl.minimum(first_row + BM, M) - 1)  # the limits never fall
    for start in range(0, end, BN):
        tokens = start + tl.arange(0, BN)
        kv_cells = (head // group * N + tokens[:, None]) * D + channels[None, :]
        keys = tl.load(k + kv_cells, mask=tokens[:, None] < N, other=0.0)
        values = tl.load(v + kv_cells, mask=tokens[:, None] < N, other=0.0)
        visible = tokens[None, :] < limit[:, None]
        scores = tl.sum(queries[:, None, :] * keys[None, :, :], axis=2)
        if bias is not None:
            scores += tl.load(bias + rows[:, None] * N + tokens[None, :], mask=visible, other=0.0)
        scores = tl.where(visible, scores, -float("inf"))

        new_top = tl.maximum(top, tl.max(scores, axis=1))
        shift = tl.where(new_top == -float("inf"), 0.0, new_top)
        rescale = tl.exp(top - shift)
        weights = tl.exp(scores - shift[:, None])
        total = total * rescale + tl.sum(weights, axis=1)
        acc = acc * rescale[:, None] + tl.sum(weights[:, :, None] * values[None, :, :], axis=1)
        top = new_top

    tl.store(o + cells, acc / tl.where(total > 0.0, total, 1.0)[:, None], mask=rows[:, None] < M)
    if lse is not None:
        tl.store(lse + head * M + rows, top + tl.log(total), mask=rows < M)


def kernel(q, k, v, limits, bias=None, return_lse=True):
    (H, M, _), (G, N, _) = q.shape, k.shape
    bias = None if bias is None else bias.contiguous()
    o = torch.empty_like(q)
    lse = torch.empty((H, M), device=q.device) if return_lse else None
    grid = (triton.cdiv(M, BLOCK_M), H)
    masked_attention[grid](q, k, v, limits, bias, o, lse, H // G, M, N, BM=BLOCK_M, BN=BLOCK_N, num_warps=1)
    return (o, lse) if return_lse else o
