import torch
import triton

from mutkern import launch

WARPS = 8


def kernel(base, indices, rows):
    N, D = rows.shape
    indices = indices.contiguous()
    out = base.clone(memory_format=torch.contiguous_format)
    grid = triton.cdiv(N, WARPS)
    launch("kernels.cu", f"scatter_add<{WARPS}>", grid, 32 * WARPS, out, indices, rows, N, D, *rows.stride())
    return out
