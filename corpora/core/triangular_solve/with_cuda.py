import torch
import triton

from mutkern import launch

WARPS = 2
SIDES = 4


def kernel(a, b):
    a, b = a.contiguous(), b.contiguous()
    B, N, R = b.shape
    x = torch.empty_like(b)
    grid = (triton.cdiv(B, WARPS), triton.cdiv(R, SIDES))
    launch("kernels.cu", f"triangular_solve<{WARPS}, {SIDES}>", grid, 32 * WARPS, a, b, x, B, N, R)
    return x
