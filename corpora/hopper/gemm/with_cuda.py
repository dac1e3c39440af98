import torch
import triton

from mutkern import TensorMap, launch

TILE_M = 128
TILE_N = 64
TILE_K = 64
STAGES = 3
CLUSTER = 2


def kernel(a, b, bias):
    M, K = a.shape
    N = b.shape[0]
    c = torch.empty((M, N), dtype=a.dtype, device=a.device)
    a_map = TensorMap(a, (TILE_M // CLUSTER, TILE_K), swizzle=128)
    b_map = TensorMap(b, (TILE_N, TILE_K), swizzle=128)
    c_map = TensorMap(c, (64, TILE_N), swizzle=128)
    grid = (triton.cdiv(N, CLUSTER * TILE_N) * CLUSTER, triton.cdiv(M, TILE_M))
    shared = 2 * (STAGES * (TILE_M + TILE_N) * TILE_K + TILE_M * TILE_N) + 1024
    args = (a_map, b_map, c_map, bias, N, K)
    launch("kernels.cu", f"gemm<{STAGES}>", grid, 384, *args, shared=shared, cluster=CLUSTER, dependent=True)
    return c
