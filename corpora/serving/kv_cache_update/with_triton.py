import triton
import triton.language as tl

BLOCK = 32
PAGE = tl.constexpr(8)


@triton.jit(do_not_specialize=["H", "D"], do_not_specialize_on_alignment=["k", "v"])
def kv_cache_update(k, v, k_cache, v_cache, slots, k_scale, H, D, BLOCK: tl.constexpr):
    token, head = tl.program_id(0), tl.program_id(1)
    slot = tl.load(slots + token)
    if slot < 0:
        return
    channels = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    mask = channels < D
    source = (token * H + head) * D + channels
    target = ((slot // PAGE * H + head) * PAGE + slot % PAGE) * D + channels
    key = tl.load(k + source, mask=mask).to(tl.float32)
    if k_scale is not None:
        key *= tl.load(k_scale + head)
    tl.store(k_cache + target, key, mask=mask)
    tl.store(v_cache + target, tl.load(v + source, mask=mask), mask=mask)


def kernel(k, v, k_cache, v_cache, slots, k_scale=None):
    T, H, D = k.shape
    k, v = k.contiguous(), v.contiguous()
    grid = (T, H, triton.cdiv(D, BLOCK))
    kv_cache_update[grid](k, v, k_cache, v_cache, slots, k_scale, H, D, BLOCK=BLOCK, num_warps=1)
