import torch
import triton

from mutkern import launch

WARPS = 4


def kernel(partial, partial_lse):
    S, M, D = partial.shape
    o = torch.empty((M, D), dtype=partial.dtype, device=partial.device)
    lse = torch.empty(M, dtype=torch.float32, device=partial.device)
    args = (partial, partial_lse, o, lse, partial_lse.stride(0), partial_lse.stride(1), S, M, D // 2)
    launch("kernels.cu", f"merge_attention<{WARPS}>", triton.cdiv(M, WARPS), 32 * WARPS, *args)
    return o, lse
