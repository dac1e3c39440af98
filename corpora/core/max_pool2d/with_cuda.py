import torch
import triton

from mutkern import launch

TILE_H = 4
TILE_W = 16


def kernel(x):
    B, C, H, W = x.shape
    x = x.contiguous()
    out_h, out_w = triton.cdiv(H, 2), triton.cdiv(W, 2)
    y = torch.empty((B, C, out_h, out_w), dtype=x.dtype, device=x.device)
    grid = (triton.cdiv(out_w, TILE_W), triton.cdiv(out_h, TILE_H), B * C)
    launch("kernels.cu", f"max_pool2d<{TILE_H}, {TILE_W}>", grid, (TILE_W, TILE_H), x, y, H, W, out_h, out_w)
    return y
