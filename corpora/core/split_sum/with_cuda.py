import torch
import triton

from mutkern import launch

THREADS = 64
MIN_CHUNK = 256
MAX_SPLITS = 8


def kernel(x):
    x = x.contiguous()
    M, N = x.shape
    splits = min(triton.cdiv(N, MIN_CHUNK), MAX_SPLITS)
    partials = torch.empty((M, splits), dtype=x.dtype, device=x.device)
    tickets = torch.zeros(M, dtype=torch.int32, device=x.device)
    sums = torch.empty(M, dtype=x.dtype, device=x.device)
    launch("kernels.cu", f"split_sum<{THREADS}>", (splits, M), THREADS, x, partials, tickets, sums, N)
    return sums
