import torch
import triton

from mutkern import launch

THREADS = 128


def kernel(x):
    M, D = x.shape[0], x.shape[1] // 2
    y = torch.empty((M, D), dtype=x.dtype, device=x.device)
    grid = (triton.cdiv(D, THREADS), M)
    launch("kernels.cu", "swiglu", grid, THREADS, x, x.stride(0), x.stride(1), y, D)
    return y
