import torch
import triton

from mutkern import launch

THREADS = 64


def kernel(table, indices, offsets):
    B, D = len(offsets) - 1, table.shape[1]
    indices, offsets = indices.contiguous(), offsets.contiguous()
    out = torch.empty((B, D), dtype=table.dtype, device=table.device)
    grid = (B, triton.cdiv(D, THREADS))
    launch("kernels.cu", "embedding_bag", grid, THREADS, table, indices, offsets, out, D, *table.stride())
    return out
