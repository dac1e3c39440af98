import torch
import triton
import triton.language as tl

BLOCK = 128
EPS = 1e-5


@triton.jit(do_not_specialize=["n"], do_not_specialize_on_alignment=["x_ptr", "weight_ptr", "bias_ptr"])
def layer_norm(x_ptr, weight_ptr, bias_ptr, y_ptr, n, eps, BLOCK: tl.constexpr):
    x_ptr += tl.program_id(0) * n
    y_ptr += tl.program_id(0) * n

    sums = tl.zeros([BLOCK], dtype=tl.float32)
    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        sums += tl.load(x_ptr + columns, mask=columns < n, other=0.0)
    mean = tl.sum(sums, axis=0) / n

    # A second pass, since the mean of squares would cancel where the mean is large.
    squares = tl.zeros([BLOCK], dtype=tl.float32)
    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        mask = columns < n
        x = tl.load(x_ptr + columns, mask=mask)
        squares += tl.where(mask, (x - mean) * (x - mean), 0.0)
    variance = tl.sum(squares, axis=0) / n
    rstd = tl.rsqrt(variance + eps)

    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        mask = columns < n
        x = tl.load(x_ptr + columns, mask=mask)
        weight = tl.load(weight_ptr + columns, mask=mask)
        bias = tl.load(bias_ptr + columns, mask=mask)
        tl.store(y_ptr + columns, (x - mean) * rstd * weight + bias, mask=mask)


def kernel(x, weight, bias):
    x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
    M, N = x.shape
    y = torch.empty_like(x)
    layer_norm[(M,)](x, weight, bias, y, N, EPS, BLOCK=BLOCK, num_warps=1)
    return y
