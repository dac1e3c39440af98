import torch
import triton
import triton.language as tl

BLOCK = 128
EPS = 1e-6


@triton.jit(do_not_specialize=["n"])
def rms_norm(x_ptr, residual_ptr, weight_ptr, y_ptr, new_residual_ptr, n, eps, BLOCK: tl.constexpr):
    base = tl.program_id(0) * n

    squares = 0.0
    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        mask = columns < n
        x = tl.load(x_ptr + base + columns, mask=mask, other=0.0)
        residual = tl.load(residual_ptr + base + columns, mask=mask, other=0.0)
        hidden = x.to(tl.float32) + residual
        tl.store(new_residual_ptr + base + columns, hidden, mask=mask)
        squares += tl.sum(hidden * hidden, axis=0)
    scale = tl.rsqrt(squares / n + eps)

    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        mask = columns < n
        x = tl.load(x_ptr + base + columns, mask=mask)
        residual = tl.load(residual_ptr + base + columns, mask=mask)
        weight = tl.load(weight_ptr + columns, mask=mask)
        hidden = x.to(tl.float32) + residual  # added again, since the stored sum has been rounded
        tl.store(y_ptr + base + columns, hidden * scale * weight, mask=mask)


def kernel(x, residual, weight):
    M, N = x.shape
    y, new_residual = torch.empty_like(x), torch.empty_like(x)
    rms_norm[(M,)](x, residual, weight, y, new_residual, N, EPS, BLOCK=BLOCK, num_warps=1)
    return y, new_residual
