import torch
import triton
import triton.language as tl

BLOCK = 64


@triton.jit(do_not_specialize=["n"], do_not_specialize_on_alignment=["x_ptr"])
def softmax(x_ptr, temperature_ptr, y_ptr, n, BLOCK: tl.constexpr):
    x_ptr += tl.program_id(0) * n
    y_ptr += tl.program_id(0) * n
    scale = 1.0 / tl.load(temperature_ptr)

    # A single pass finds the maximum and the sum, which is rescaled as the maximum grows.
    top = -float("inf")
    total = 0.0
    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + columns, mask=columns < n, other=-float("inf"))
        new_top = tl.maximum(top, tl.max(x, axis=0))
        total = total * tl.exp((top - new_top) * scale) + tl.sum(tl.exp((x - new_top) * scale), axis=0)
        top = new_top

    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        mask = columns < n
        x = tl.load(x_ptr + columns, mask=mask)
        tl.store(y_ptr + columns, tl.exp((x - top) * scale) / total, mask=mask)


def kernel(x, temperature):
    x = x.contiguous()
    M, N = x.shape
    y = torch.empty_like(x)
    softmax[(M,)](x, temperature, y, N, BLOCK=BLOCK, num_warps=1)
    return y
