import torch

from mutkern import launch

THREADS = 64
WINDOW = 7
STEP = 2
PAD = 3


def kernel(x):
    B, C, L = x.shape
    out_length = (L + 2 * PAD - WINDOW) // STEP + 1
    y = torch.empty((B, C, out_length), dtype=x.dtype, device=x.device)
    grid = ((out_length + THREADS - 1) // THREADS, C, B)
    launch("kernels.cu", "avg_pool1d", grid, THREADS, x, y, C, L, out_length, WINDOW, STEP, PAD, *x.stride())
    return y
