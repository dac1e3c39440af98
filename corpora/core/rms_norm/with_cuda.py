import torch

from mutkern import launch

THREADS = 64
EPS = 1e-6


def kernel(x, residual, weight):
    M, N = x.shape
    y, new_residual = torch.empty_like(x), torch.empty_like(x)
    args = (x, residual, weight, y, new_residual, N, EPS)
    launch("kernels.cu", f"rms_norm<{THREADS}>", M, THREADS, *args, shared=4 * N)
    return y, new_residual
