import torch
import triton
import triton.language as tl

BLOCK = 128


@triton.jit(do_not_specialize=["row_stride", "column_stride", "D"], do_not_specialize_on_alignment=["x"])
def swiglu(x, row_stride, column_stride, y, D, BLOCK: tl.constexpr):
    row = tl.program_id(1).to(tl.int64)
    columns = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < D
    x += row * row_stride
    gate = tl.load(x + columns * column_stride, mask=mask).to(tl.float32)
    up = tl.load(x + (D + columns) * column_stride, mask=mask)
    tl.store(y + row * D + columns, gate * tl.sigmoid(gate) * up, mask=mask)


def kernel(x):
    M, D = x.shape[0], x.shape[1] // 2
    y = torch.empty((M, D), dtype=x.dtype, device=x.device)
    swiglu[(triton.cdiv(D, BLOCK), M)](x, x.stride(0), x.stride(1), y, D, BLOCK=BLOCK, num_warps=1)
    return y
