import torch
import triton

from mutkern import launch

GROUP = 64
WARPS = 4
EPS = 1e-4


def kernel(x):
    M, N = x.shape
    q = torch.empty((M, N), dtype=torch.float8_e4m3fn, device=x.device)
    scale = torch.empty((M, N // GROUP), dtype=torch.float32, device=x.device)
    groups = scale.numel()
    grid = triton.cdiv(groups, WARPS)
    launch("kernels.cu", f"quantise_fp8<{WARPS}>", grid, 32 * WARPS, x, q, scale, groups, EPS)
    return q, scale
