import torch
import triton
import triton.language as tl

BLOCK = 256
THRESHOLD = 20.0


@triton.jit
def log1p(x):
    # The ratio undoes the rounding of 1 + x.
    rounded = 1.0 + x
    return tl.where(rounded == 1.0, x, tl.log(rounded) * (x / (rounded - 1.0)))


@triton.jit(do_not_specialize=["n"], do_not_specialize_on_alignment=["x_ptr"])
def softplus(x_ptr, beta_ptr, y_ptr, n, threshold, BLOCK: tl.constexpr):
    cells = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = cells < n
    x = tl.load(x_ptr + cells, mask=mask)
    beta = tl.load(beta_ptr)
    scaled = beta * x
    y = tl.where(scaled > threshold, x, log1p(tl.exp(scaled)) / beta)
    tl.store(y_ptr + cells, y, mask=mask)


def kernel(x, beta):
    x = x.contiguous()
    y = torch.empty_like(x)
    softplus[(triton.cdiv(len(x), BLOCK),)](x, beta, y, len(x), THRESHOLD, BLOCK=BLOCK, num_warps=2)
    return y
