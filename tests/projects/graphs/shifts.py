import torch
import triton
import triton.language as tl


@triton.jit
def _shift(x, y, n, TILE: tl.constexpr):
    i = tl.arange(0, TILE)
    tl.store(y + i, tl.load(x + i, mask=i < n) + 0.5, mask=i < n)


def shift(x):
    y = torch.empty_like(x)
    _shift[(1,)](x, y, len(x), TILE=128)
    return y
