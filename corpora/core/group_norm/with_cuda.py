import torch

from mutkern import launch

THREADS = 128
EPS = 1e-5


def kernel(x, weight, bias):
    x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
    B, G, C, S = x.shape
    y = torch.empty_like(x)
    launch("kernels.cu", f"group_norm<{THREADS}>", (G, B), THREADS, x, weight, bias, y, C, S, EPS)
    return y
