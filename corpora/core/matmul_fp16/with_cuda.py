import torch
import triton

from mutkern import launch

TILE_M = 32
TILE_N = 32
TILE_K = 32


def kernel(a, b):
    M, K = a.shape
    N = b.shape[1]
    c = torch.empty((M, N), dtype=a.dtype, device=a.device)
    grid = (triton.cdiv(N, TILE_N), triton.cdiv(M, TILE_M))
    warps = (TILE_M // 16) * (TILE_N // 16)
    launch("kernels.cu", f"matmul_fp16<{TILE_M}, {TILE_N}, {TILE_K}>", grid, 32 * warps, a, b, c, M, N, K)
    return c
