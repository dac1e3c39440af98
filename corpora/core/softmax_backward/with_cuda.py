import torch

from mutkern import launch

THREADS = 128


def kernel(dy, y):
    y = y.contiguous()
    M, N = y.shape
    dx = torch.empty_like(y)
    launch("kernels.cu", f"softmax_backward<{THREADS}>", M, THREADS, dy, dy.stride(0), dy.stride(1), y, dx, N)
    return dx
