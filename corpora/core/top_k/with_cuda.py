import torch
import triton

from mutkern import launch

K = 4
WARPS = 2


def kernel(scores):
    M, N = scores.shape
    scores = scores.contiguous()
    values = torch.empty((M, K), dtype=scores.dtype, device=scores.device)
    indices = torch.empty((M, K), dtype=torch.int32, device=scores.device)
    grid = triton.cdiv(M, WARPS)
    launch("kernels.cu", f"top_k<{K}, {WARPS}>", grid, 32 * WARPS, scores, values, indices, M, N)
    return values, indices
