"""Launch code for chunked.cu."""

import torch
import triton

from mutkern import launch

CHUNK = 64
WARPS = 4


def kernel(q, k, v, g, beta, initial_state):
    B, T, H, K = q.shape
    V = v.shape[-1]
    beta = beta.unsqueeze(-1)
    o = torch.empty((B, T, H, V), dtype=q.dtype, device=q.device)
    final_state = torch.empty((B, H, K, V), dtype=q.dtype, device=q.device)
    scale = K**-0.5
    grid = (triton.cdiv(V, 32), H, B)
    shared = 4 * (2 * CHUNK * CHUNK + K * 32)
    inputs = [item for x in (q, k, v, g, beta, initial_state) for item in (x, x.stride())]
    args = (*inputs, o, final_state, T, H, K, V, scale)
    launch("chunked.cu", f"kda_chunked<{CHUNK}, {WARPS}>", grid, 32 * WARPS, *args, shared=shared)
    return o, final_state
