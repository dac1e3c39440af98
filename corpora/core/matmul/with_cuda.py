import torch
import triton

from mutkern import launch

TILE = 32
DEPTH = 16
PATCH = 4


def kernel(a, b, c, alpha, beta):
    M, K = a.shape
    N = b.shape[1]
    out = torch.empty((M, N), dtype=a.dtype, device=a.device)
    grid = (triton.cdiv(N, TILE), triton.cdiv(M, TILE))
    threads = (TILE // PATCH) ** 2
    args = (a, a.stride(), b, b.stride(), c, c.stride(), alpha, beta, out, M, N, K)
    launch("kernels.cu", f"matmul<{TILE}, {DEPTH}, {PATCH}>", grid, threads, *args)
    return out
