import torch

from mutkern import launch

THREADS = 128


def kernel(x):
    x = x.contiguous()
    M, N = x.shape
    y = torch.empty_like(x)
    launch("kernels.cu", f"cumsum<{THREADS}>", M, THREADS, x, y, N)
    return y
