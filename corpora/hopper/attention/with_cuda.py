import math

import torch
import triton

from mutkern import TensorMap, launch

QUERIES = 128
KEYS = 64
STAGES = 2


def kernel(q, k, v):
    heads, T, D = q.shape
    group = heads // k.shape[0]
    o = torch.empty_like(q)
    lse = torch.empty((heads, T), dtype=torch.float32, device=q.device)
    q_map = TensorMap(q, (1, QUERIES, D), swizzle=128)
    k_map = TensorMap(k, (1, KEYS, D), swizzle=128)
    v_map = TensorMap(v, (1, KEYS, D), swizzle=128)
    scale = D**-0.5 * math.log2(math.e)  # scores are in base 2
    grid = (triton.cdiv(T, QUERIES), heads)
    shared = 2 * (QUERIES + 2 * STAGES * KEYS) * D + 1024
    args = (q_map, k_map, v_map, o, lse, group, T, scale)
    launch("kernels.cu", f"attention<{STAGES}>", grid, 384, *args, shared=shared)
    return o, lse
