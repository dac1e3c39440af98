import math

import torch
import triton

from mutkern import launch

QUERIES = 32
KEYS = 16
TEAM = 2


def kernel(q, k, v):
    B, heads, T, D = q.shape
    group = heads // k.shape[1]
    o = torch.empty_like(q)
    lse = torch.empty((B, heads, T), dtype=torch.float32, device=q.device)
    scale = D**-0.5 * math.log2(math.e)
    grid = (triton.cdiv(T, QUERIES), heads, B)
    name = f"flash_attention<{D}, {QUERIES}, {KEYS}, {TEAM}>"
    launch("kernels.cu", name, grid, QUERIES * TEAM, q, k, v, o, lse, heads, group, T, scale)
    return o, lse
