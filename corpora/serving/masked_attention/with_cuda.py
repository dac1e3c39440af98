import torch
import triton

from mutkern import launch

ROWS = 4
KEYS = 16


def kernel(q, k, v, limits, bias=None, return_lse=True):
    (H, M, D), (G, N, _) = q.shape, k.shape
    bias = None if bias is None else bias.contiguous()
    o = torch.empty_like(q)
    lse = torch.empty((H, M), device=q.device) if return_lse else None
    name, grid = f"masked_attention<{ROWS}, {KEYS}>", (triton.cdiv(M, ROWS), H)
    launch("kernels.cu", name, grid, ROWS * D, q, k, v, limits, bias, o, lse, H // G, M, N)
    return (o, lse) if return_lse else o
