import torch
import triton

from mutkern import launch

ROWS = 4
EPS = 1e-5


def kernel(dy, x, weight):
    dy, x, weight = dy.contiguous(), x.contiguous(), weight.contiguous()
    M, N = x.shape
    dx = torch.empty_like(x)
    dweight = torch.zeros(N, dtype=x.dtype, device=x.device)
    dbias = torch.zeros(N, dtype=x.dtype, device=x.device)
    args = (dy, x, weight, dx, dweight, dbias, M, N, EPS)
    launch("kernels.cu", f"layer_norm_backward<{ROWS}>", triton.cdiv(M, ROWS), 32 * ROWS, *args)
    return dx, dweight, dbias
