import torch
import triton

from mutkern import launch

MIN_PADDED = 64  # a whole warp of pairs


def kernel(x):
    M, N = x.shape
    values = torch.empty((M, N), dtype=x.dtype, device=x.device)
    indices = torch.empty((M, N), dtype=torch.int32, device=x.device)
    padded = max(triton.next_power_of_2(N), MIN_PADDED)
    args = (x, values, indices, x.stride(0), x.stride(1), N, padded)
    launch("kernels.cu", "bitonic_sort", M, padded // 2, *args)
    return values, indices
