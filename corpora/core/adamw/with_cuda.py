import torch
import triton

from mutkern import launch

THREADS = 64
CHUNK = 256
BETA1 = 0.9
BETA2 = 0.999
EPS = 1e-8
WEIGHT_DECAY = 0.1


def kernel(param, grad, m, v, lr, step):
    param, grad, m, v = param.contiguous(), grad.contiguous(), m.contiguous(), v.contiguous()
    new_param, new_m, new_v = torch.empty_like(param), torch.empty_like(m), torch.empty_like(v)
    n = len(param)
    tensors = (param, grad, m, v, lr, step, new_param, new_m, new_v)
    scalars = (1 - BETA1, 1 - BETA2, EPS, WEIGHT_DECAY)
    launch("kernels.cu", "adamw", triton.cdiv(n, CHUNK), THREADS, *tensors, n, CHUNK, *scalars)
    return new_param, new_m, new_v
