import torch
import triton

from mutkern import launch

CHUNK = 16
ROWS = 8


def kernel(q, k, v, state, A_log, a, dt_bias, b, cu_seqlens, scale):
    T, H, K = q.shape
    N, HV, V, _ = state.shape
    gates = (A_log.contiguous(), a.contiguous(), dt_bias.contiguous(), b.contiguous())
    scale = float(scale) or K**-0.5
    output = torch.empty((T, HV, V), dtype=v.dtype, device=v.device)
    new_state = torch.empty_like(state)
    grid = (triton.cdiv(V, ROWS), HV, N)
    args = (q, k, v, v.stride(), state, *gates, cu_seqlens.contiguous(), output, new_state)
    launch("kernels.cu", f"gdn_prefill<{CHUNK}, {ROWS}>", grid, 8 * ROWS, *args, H, HV, K, V, scale)
    return output, new_state
