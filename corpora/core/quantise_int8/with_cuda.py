import torch

from mutkern import launch

THREADS = 128
EPS = 1e-5


def kernel(x):
    M, N = x.shape
    x = x.contiguous()
    q = torch.empty((M, N), dtype=torch.int8, device=x.device)
    scale = torch.empty(M, dtype=torch.float32, device=x.device)
    launch("kernels.cu", f"quantise_int8<{THREADS}>", M, THREADS, x, q, scale, N, EPS)
    return q, scale
