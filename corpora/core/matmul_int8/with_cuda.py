import torch
import triton

from mutkern import launch

TILE_M = 32
TILE_N = 16
TILE_K = 64


def kernel(a, b, row_scale, column_scale, bias):
    M, K = a.shape
    N = b.shape[0]
    c = torch.empty((M, N), dtype=torch.bfloat16, device=a.device)
    grid = (triton.cdiv(N, TILE_N), triton.cdiv(M, TILE_M))
    warps = (TILE_M // 16) * (TILE_N // 8)
    name = f"matmul_int8<{TILE_M}, {TILE_N}, {TILE_K}>"
    launch("kernels.cu", name, grid, 32 * warps, a, b, row_scale, column_scale, bias, c, M, N, K)
    return c
