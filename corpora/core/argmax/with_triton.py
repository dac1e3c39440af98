import torch
import triton
import triton.language as tl

BLOCK = 128


@triton.jit(do_not_specialize=["row_stride", "column_stride", "n"], do_not_specialize_on_alignment=["x"])
def argmax(x, row_stride, column_stride, values, indices, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x += row * row_stride
    best = -float("inf")
    index = -1
    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK).to(tl.int64)
        tile = tl.load(x + columns * column_stride, mask=columns < n, other=-float("inf"))
        top, position = tl.max(tile.to(tl.float32), axis=0, return_indices=True)
        index = tl.where(top > best, start + position, index)
        best = tl.maximum(best, top)
    tl.store(values + row, best)
    tl.store(indices + row, index)


def kernel(x):
    M, N = x.shape
    values = torch.empty(M, dtype=x.dtype, device=x.device)
    indices = torch.empty(M, dtype=torch.int64, device=x.device)
    argmax[(M,)](x, x.stride(0), x.stride(1), values, indices, N, BLOCK=BLOCK, num_warps=1)
    return values, indices
