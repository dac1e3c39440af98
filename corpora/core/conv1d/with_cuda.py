import torch
import triton

from mutkern import launch

TILE = 128
THREADS = 64


def kernel(x, weight, bias):
    B, C, T = x.shape
    x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
    y = torch.empty_like(x)
    grid = (triton.cdiv(T, TILE), C, B)
    launch("kernels.cu", f"causal_conv1d<{TILE}, {THREADS}>", grid, THREADS, x, weight, bias, y, C, T)
    return y
