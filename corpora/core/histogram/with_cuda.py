import torch
import triton

from mutkern import launch

BINS = 128
BIN_WIDTH = 0.5
CHUNK = 256
THREADS = 64


def kernel(x):
    x = x.contiguous()
    n = len(x)
    counts = torch.zeros(BINS, dtype=torch.int32, device=x.device)
    grid = triton.cdiv(n, CHUNK)
    launch("kernels.cu", f"histogram<{BINS}, {CHUNK}>", grid, THREADS, x, counts, n, 1 / BIN_WIDTH)
    return counts
