import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

BLOCK = 128
EPS = 1e-5


@triton.jit(do_not_specialize=["n"], do_not_specialize_on_alignment=["x"])
def quantise_int8(x, q, scales, n, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x += row * n
    q += row * n

    largest = tl.zeros((BLOCK,), dtype=tl.float32)
    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(x + columns, mask=columns < n, other=0.0).to(tl.float32)
        largest = tl.maximum(largest, tl.abs(values))
    scale = tl.maximum(tl.max(largest, axis=0), eps) / 127.0  # a row of zeros must not divide by zero
    tl.store(scales + row, scale)

    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(x + columns, mask=columns < n).to(tl.float32)
        levels = tl.clamp(libdevice.rint(values / scale), -127.0, 127.0)
        tl.store(q + columns, levels.to(tl.int8), mask=columns < n)


def kernel(x):
    M, N = x.shape
    x = x.contiguous()
    q = torch.empty((M, N), dtype=torch.int8, device=x.device)
    scale = torch.empty(M, dtype=torch.float32, device=x.device)
    quantise_int8[(M,)](x, q, scale, N, EPS, BLOCK=BLOCK, num_warps=2)
    return q, scale
