import torch
import triton
import triton.language as tl

BLOCK = 128


@triton.jit(do_not_specialize=["n"], do_not_specialize_on_alignment=["x"])
def cumsum(x, y, n, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    carry = 0.0
    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        mask = columns < n
        tile = tl.load(x + row * n + columns, mask=mask, other=0.0)
        tl.store(y + row * n + columns, carry + tl.cumsum(tile, axis=0), mask=mask)
        carry += tl.sum(tile, axis=0)


def kernel(x):
    x = x.contiguous()
    M, N = x.shape
    y = torch.empty_like(x)
    cumsum[(M,)](x, y, N, BLOCK=BLOCK, num_warps=1)
    return y
