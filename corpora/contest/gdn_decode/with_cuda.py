import torch
import triton

from mutkern import launch

THREADS = 128
ROW_LANES = 8


def kernel(q, k, v, state, A_log, a, dt_bias, b, scale):
    B, _, H, K = q.shape
    HV, V = v.shape[2:]
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    gates = (A_log.contiguous(), a.contiguous(), dt_bias.contiguous(), b.contiguous())
    scale = float(scale) or K**-0.5
    output = torch.empty_like(v)
    new_state = torch.empty_like(state)
    grid = (triton.cdiv(V, THREADS // ROW_LANES), HV, B)
    args = (q, k, v, state, *gates, output, new_state, H, HV // H, K, V, scale)
    launch("kernels.cu", f"gdn_decode<{THREADS}, {ROW_LANES}>", grid, THREADS, *args)
    return output, new_state
