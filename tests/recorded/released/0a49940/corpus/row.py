import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["n"])
def softmax(x, y, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    cells = tl.program_id(0) * n + columns
    row = tl.load(x + cells, mask=columns < n, other=-float("inf"))
    weights = tl.exp(row - tl.max(row, axis=0))
    tl.store(y + cells, weights / tl.sum(weights, axis=0), mask=columns < n)


def kernel(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    softmax[(len(x),)](x, y, x.shape[-1], BLOCK=triton.next_power_of_2(x.shape[-1]))
    return y
