import torch
import triton
import triton.language as tl

BLOCK_H = 4
BLOCK_W = 16


@triton.jit(do_not_specialize=["H", "W", "out_h", "out_w"], do_not_specialize_on_alignment=["x"])
def max_pool2d(x, y, H, W, out_h, out_w, BH: tl.constexpr, BW: tl.constexpr):
    plane = tl.program_id(2).to(tl.int64)
    rows = tl.program_id(1) * BH + tl.arange(0, BH)[:, None]
    columns = tl.program_id(0) * BW + tl.arange(0, BW)[None, :]

    best = tl.full((BH, BW), -float("inf"), dtype=tl.float32)
    for dy in range(3):
        h = rows * 2 + dy - 1
        for dx in range(3):
            w = columns * 2 + dx - 1
            inside = (h >= 0) & (h < H) & (w >= 0) & (w < W)
            values = tl.load(x + (plane * H + h) * W + w, mask=inside, other=-float("inf"))
            best = tl.maximum(best, values.to(tl.float32))
    target = y + (plane * out_h + rows) * out_w + columns
    tl.store(target, best.to(tl.float16), mask=(rows < out_h) & (columns < out_w))


def kernel(x):
    B, C, H, W = x.shape
    x = x.contiguous()
    out_h, out_w = triton.cdiv(H, 2), triton.cdiv(W, 2)
    y = torch.empty((B, C, out_h, out_w), dtype=x.dtype, device=x.device)
    grid = (triton.cdiv(out_w, BLOCK_W), triton.cdiv(out_h, BLOCK_H), B * C)
    max_pool2d[grid](x, y, H, W, out_h, out_w, BH=BLOCK_H, BW=BLOCK_W, num_warps=2)
    return y
