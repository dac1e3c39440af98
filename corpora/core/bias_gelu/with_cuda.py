import torch
import triton

from mutkern import launch

THREADS = 64
PASSES = 2  # of the grid over the vectors


def kernel(x, bias):
    x, bias = x.contiguous(), bias.contiguous()
    y = torch.empty_like(x)
    blocks = triton.cdiv(x.numel(), 8 * THREADS * PASSES)
    launch("kernels.cu", "bias_gelu", blocks, THREADS, x, bias, y, x.numel(), x.shape[1])
    return y
