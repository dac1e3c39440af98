import torch
import triton

from mutkern import launch

ROWS = 4
THREADS = 64
EPS = 1e-6


def kernel(dy, x, weight):
    dy, x, weight = dy.contiguous(), x.contiguous(), weight.contiguous()
    M, N = x.shape
    parts = triton.cdiv(M, ROWS)
    dx = torch.empty_like(x)
    partial = torch.zeros((parts, N), dtype=torch.float32, device=x.device)
    dweight = torch.empty(N, dtype=torch.float32, device=x.device)
    name = f"rms_norm_backward<{ROWS}, {THREADS}>"
    launch("kernels.cu", name, parts, THREADS, dy, x, weight, dx, partial, M, N, EPS)
    launch("kernels.cu", "sum_partials", triton.cdiv(N, THREADS), THREADS, partial, dweight, parts, N)
    return dx, dweight
