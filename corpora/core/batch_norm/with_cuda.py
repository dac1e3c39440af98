import torch

from mutkern import launch

THREADS = 64
EPS = 1e-5
MOMENTUM = 0.1


def kernel(x, weight, bias, running_mean, running_var):
    B, C, S = x.shape
    y = torch.empty((B, C, S), dtype=x.dtype, device=x.device)
    new_mean, new_var = torch.empty_like(running_mean), torch.empty_like(running_var)
    args = (x, x.stride(), weight, bias, running_mean, running_var, y, new_mean, new_var)
    launch("kernels.cu", f"batch_norm<{THREADS}>", C, THREADS, *args, B, C, S, MOMENTUM, EPS)
    return y, new_mean, new_var
