import torch
import triton

from mutkern import launch

WARPS = 4
STEPS = 4


def kernel(a, b, initial_state):
    B, T, D = a.shape
    initial_state = initial_state.contiguous()
    h = torch.empty((B, T, D), dtype=a.dtype, device=a.device)
    final_state = torch.empty_like(initial_state)
    args = (a, a.stride(), b, b.stride(), initial_state, h, final_state, T, D)
    launch("kernels.cu", f"linear_scan<{WARPS}, {STEPS}>", (triton.cdiv(D, 32), B), 32 * WARPS, *args)
    return h, final_state
