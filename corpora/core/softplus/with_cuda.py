import torch
import triton

from mutkern import launch

THREADS = 64
ITEMS = 4
THRESHOLD = 20.0


def kernel(x, beta):
    x = x.contiguous()
    y = torch.empty_like(x)
    blocks = triton.cdiv(len(x), THREADS * ITEMS)
    launch("kernels.cu", f"softplus<{THREADS}, {ITEMS}>", blocks, THREADS, x, beta, y, len(x), THRESHOLD)
    return y
