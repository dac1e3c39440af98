import torch
import triton
import triton.language as tl

ROWS = 4
WORDS = 32
SPLITS = 2
BITS = tl.constexpr(4)
PACK = tl.constexpr(8)  # weights in a word
GROUP = tl.constexpr(64)


@triton.jit(do_not_specialize=["N", "K"])
def gemv_int4(x, packed, scales, zeros, sums, N, K, ROWS: tl.constexpr, WORDS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    words = K // PACK
    groups = tl.cdiv(K, GROUP)
    slots = tl.arange(0, PACK)

    # The splits take turns at the tiles of K.
    acc = tl.zeros((ROWS, WORDS), dtype=tl.float32)
    for start in range(tl.program_id(1) * WORDS, words, tl.num_programs(1) * WORDS):
        w = start + tl.arange(0, WORDS)
        mask = (rows[:, None] < N) & (w[None, :] < words)
        group = rows[:, None] * groups + w[None, :] * PACK // GROUP
        word = tl.load(packed + rows[:, None] * words + w[None, :], mask=mask)
        zero = tl.load(zeros + group, mask=mask)
        scale = tl.load(scales + group, mask=mask, other=0.0)
        values = tl.load(x + w[:, None] * PACK + slots[None, :], mask=w[:, None] < words, other=0.0)
        codes = (word[:, :, None] >> (slots * BITS)[None, None, :]) & 0xF
        weights = (codes - zero[:, :, None]).to(tl.float32)
        acc += tl.sum(weights * values[None, :, :], axis=2) * scale
    tl.atomic_add(sums + rows, tl.sum(acc, axis=1), mask=rows < N, sem="relaxed")


def kernel(x, packed, scales, zeros):
    N, K = packed.shape[0], x.shape[0]
    sums = torch.zeros(N, dtype=torch.float32, device=x.device)
    grid = (triton.cdiv(N, ROWS), SPLITS)
    gemv_int4[grid](x, packed, scales, zeros, sums, N, K, ROWS=ROWS, WORDS=WORDS, num_warps=4)
    return sums.to(x.dtype)
