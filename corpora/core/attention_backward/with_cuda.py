import torch
import triton

from mutkern import launch

QUERIES = 16
KEYS = 16


def kernel(q, k, v, do, lse, delta):
    H, T, D = q.shape
    S = k.shape[1]
    dq = torch.zeros((H, T, D), dtype=torch.float32, device=q.device)
    dk, dv = torch.empty_like(k), torch.empty_like(v)
    name = f"attention_backward<{D}, {QUERIES}, {KEYS}>"
    args = (q, k, v, do, lse, delta, dq, dk, dv, T, S, D**-0.5)
    launch("kernels.cu", name, (triton.cdiv(S, KEYS), H), KEYS * D, *args)
    return dq.to(q.dtype), dk, dv
