import torch
import triton
import triton.language as tl

BLOCK_H = 4
BLOCK_D = 16


@triton.jit(
    do_not_specialize=["T", "H", "D", "P"],
    do_not_specialize_on_alignment=["cos_table", "sin_table", "positions"],
)
def rope(x, cos_table, sin_table, positions, y, T, H, D, P, BH: tl.constexpr, BD: tl.constexpr):
    batch = tl.program_id(1)
    token = batch.to(tl.int64) * T + tl.program_id(0)
    channels = tl.program_id(2) * BD + tl.arange(0, BD)[None, :]
    table_row = batch * P + tl.load(positions + token)
    cos = tl.load(cos_table + table_row * D + channels, mask=channels < D)
    sin = tl.load(sin_table + table_row * D + channels, mask=channels < D)

    for start in range(0, H, BH):
        heads = start + tl.arange(0, BH)[:, None]
        cells = (token * H + heads) * 2 * D + channels
        inside = (heads < H) & (channels < D)
        first = tl.load(x + cells, mask=inside).to(tl.float32)
        second = tl.load(x + cells + D, mask=inside).to(tl.float32)
        tl.store(y + cells, (first * cos - second * sin).to(tl.bfloat16), mask=inside)
        tl.store(y + cells + D, (second * cos + first * sin).to(tl.bfloat16), mask=inside)


def kernel(x, cos, sin, positions):
    B, T, H, _ = x.shape
    _, P, D = cos.shape
    cos, sin, positions = cos.contiguous(), sin.contiguous(), positions.contiguous()
    y = torch.empty_like(x)
    grid = (T, B, triton.cdiv(D, BLOCK_D))
    rope[grid](x, cos, sin, positions, y, T, H, D, P, BH=BLOCK_H, BD=BLOCK_D, num_warps=1)
    return y
