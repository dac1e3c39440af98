import torch
import triton

from mutkern import launch

ROWS = 4
ITEMS = 2


def kernel(x, temperature):
    x = x.contiguous()
    M, N = x.shape
    y = torch.empty_like(x)
    blocks = triton.cdiv(M, ROWS)
    launch("kernels.cu", f"softmax<{ROWS}, {ITEMS}>", blocks, 32 * ROWS, x, temperature, y, M, N)
    return y
