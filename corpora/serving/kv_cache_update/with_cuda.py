import torch

from mutkern import launch

THREADS = 32
TYPES = {torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}


def kernel(k, v, k_cache, v_cache, slots, k_scale=None):
    T, H, D = k.shape
    if T == 0:
        return
    k, v, slots = k.contiguous(), v.contiguous(), slots.to(torch.int64)
    name = f"kv_cache_update<{TYPES[k.dtype]}>"
    launch("kernels.cu", name, (T, H), THREADS, k, v, k_cache, v_cache, slots, k_scale, H, D)
