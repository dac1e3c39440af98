import torch
import triton

from mutkern import launch

WARPS = 4
SPLITS = 2


def kernel(x, packed, scales, zeros):
    N, K = packed.shape[0], x.shape[0]
    sums = torch.zeros(N, dtype=torch.float32, device=x.device)
    grid = (triton.cdiv(N, WARPS), SPLITS)
    launch("kernels.cu", f"gemv_int4<{WARPS}>", grid, 32 * WARPS, x, packed, scales, zeros, sums, N, K)
    return sums.to(x.dtype)
