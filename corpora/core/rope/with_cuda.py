import torch

from mutkern import launch

THREADS = 64


def kernel(x, cos, sin, positions):
    B, T, H, _ = x.shape
    _, P, D = cos.shape
    cos, sin, positions = cos.contiguous(), sin.contiguous(), positions.contiguous()
    y = torch.empty_like(x)
    launch("kernels.cu", "rope", (T, B), THREADS, x, cos, sin, positions, y, T, H, D, P)
    return y
