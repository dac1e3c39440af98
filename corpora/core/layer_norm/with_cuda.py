import torch
import triton

from mutkern import launch

ITEMS = 2  # for each thread, until the block is full
MAX_THREADS = 256
EPS = 1e-5


def kernel(x, weight, bias):
    x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
    M, N = x.shape
    y = torch.empty_like(x)
    threads = min(triton.cdiv(N, ITEMS), MAX_THREADS)
    launch("kernels.cu", "layer_norm", M, threads, x, weight, bias, y, N, EPS)
    return y
