import torch
import triton

from mutkern import launch

TILE = 32
ROWS = 4


def kernel(x):
    B, M, N = x.shape
    y = torch.empty((B, N, M), dtype=x.dtype, device=x.device)
    grid = (triton.cdiv(N, TILE), triton.cdiv(M, TILE), B)
    launch("kernels.cu", f"transpose<{TILE}, {ROWS}>", grid, (TILE, ROWS), x, y, M, N, *x.stride())
    return y
