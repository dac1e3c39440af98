import torch
import triton
import triton.language as tl

MIN_BLOCK = 256  # short rows share one compiled kernel


@triton.jit(
    do_not_specialize=["row_stride", "column_stride", "n"], do_not_specialize_on_alignment=["dy_ptr", "y_ptr"]
)
def softmax_backward(dy_ptr, row_stride, column_stride, y_ptr, dx_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK).to(tl.int64)
    mask = columns < n
    dy = tl.load(dy_ptr + row * row_stride + columns * column_stride, mask=mask, other=0.0)
    y = tl.load(y_ptr + row * n + columns, mask=mask, other=0.0)
    dot = tl.sum(dy * y, axis=0)
    tl.store(dx_ptr + row * n + columns, y * (dy - dot), mask=mask)


def kernel(dy, y):
    y = y.contiguous()
    M, N = y.shape
    dx = torch.empty_like(y)
    block = max(triton.next_power_of_2(N), MIN_BLOCK)
    softmax_backward[(M,)](dy, dy.stride(0), dy.stride(1), y, dx, N, BLOCK=block, num_warps=2)
    return dx
