import torch
import triton

from mutkern import launch

THREADS = 128


def kernel(dy, gate, up):
    dgate, dup = torch.empty_like(gate), torch.empty_like(up)
    n = dy.numel()
    launch("kernels.cu", "swiglu_backward", triton.cdiv(n, 2 * THREADS), THREADS, dy, gate, up, dgate, dup, n)
    return dgate, dup
