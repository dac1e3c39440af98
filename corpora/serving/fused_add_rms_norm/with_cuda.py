import torch

from mutkern import launch

THREADS = 64
TYPES = {torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}


def kernel(x, residual, weight, eps=1e-6, *, unit_offset=False):
    M, N = x.shape
    if M == 0:
        return x, residual
    name = f"fused_add_rms_norm<{TYPES[x.dtype]}, {THREADS}>"
    launch("kernels.cu", name, M, THREADS, x, residual, weight, N, eps, float(unit_offset), shared=4 * N)
    return x, residual
