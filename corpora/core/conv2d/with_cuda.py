import torch
import triton

from mutkern import launch

TILE_H = 4
TILE_W = 8
FILTERS = 8
THREADS_Z = 2


def kernel(x, weight):
    B, C, H, W = x.shape
    F = weight.shape[0]
    x, weight = x.contiguous(), weight.contiguous()
    y = torch.empty((B, F, H, W), dtype=x.dtype, device=x.device)
    grid = (triton.cdiv(H, TILE_H) * triton.cdiv(W, TILE_W), triton.cdiv(F, FILTERS), B)
    name = f"conv2d<{TILE_H}, {TILE_W}, {FILTERS}, {THREADS_Z}>"
    launch("kernels.cu", name, grid, (TILE_W, TILE_H, THREADS_Z), x, weight, y, C, F, H, W)
    return y
