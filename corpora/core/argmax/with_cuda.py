import torch

from mutkern import launch

THREADS = 128


def kernel(x):
    M, N = x.shape
    values = torch.empty(M, dtype=x.dtype, device=x.device)
    indices = torch.empty(M, dtype=torch.int64, device=x.device)
    launch("kernels.cu", f"argmax<{THREADS}>", M, THREADS, x, x.stride(0), x.stride(1), values, indices, N)
    return values, indices
