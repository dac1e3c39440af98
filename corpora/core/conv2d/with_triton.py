"""An implicit matrix product, whose inner dimension runs over the channels and their nine taps."""

import torch
import triton
import triton.language as tl

BLOCK_F = 16
BLOCK_PIXELS = 32
BLOCK_K = 16


@triton.jit(do_not_specialize=["C", "F", "H", "W"], do_not_specialize_on_alignment=["x", "weight"])
def conv2d(x, weight, y, C, F, H, W, BF: tl.constexpr, BP: tl.constexpr, BK: tl.constexpr):
    batch = tl.program_id(2)
    filters = tl.program_id(1) * BF + tl.arange(0, BF)[:, None]
    pixels = tl.program_id(0) * BP + tl.arange(0, BP)[None, :]
    rows = pixels // W
    columns = pixels % W
    K = C * 9

    acc = tl.zeros((BF, BP), dtype=tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        taps = tl.load(weight + filters * K + k[None, :], mask=(filters < F) & (k[None, :] < K), other=0.0)
        channels = k[:, None] // 9
        h = rows + k[:, None] % 9 // 3 - 1
        w = columns + k[:, None] % 3 - 1
        in_image = (channels < C) & (h >= 0) & (h < H) & (w >= 0) & (w < W)
        patches = tl.load(x + ((batch * C + channels) * H + h) * W + w, mask=in_image, other=0.0)
        acc = tl.dot(taps, patches, acc, input_precision="ieee")
    tl.store(y + (batch * F + filters) * H * W + pixels, acc, mask=(filters < F) & (pixels < H * W))


def kernel(x, weight):
    B, C, H, W = x.shape
    F = weight.shape[0]
    x, weight = x.contiguous(), weight.contiguous()
    y = torch.empty((B, F, H, W), dtype=x.dtype, device=x.device)
    grid = (triton.cdiv(H * W, BLOCK_PIXELS), triton.cdiv(F, BLOCK_F), B)
    conv2d[grid](x, weight, y, C, F, H, W, BF=BLOCK_F, BP=BLOCK_PIXELS, BK=BLOCK_K, num_warps=2, num_stages=1)
    return y
