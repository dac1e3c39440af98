import torch
import triton
import triton.language as tl

BLOCK_M = 32
BLOCK_N = 32


@triton.jit(
    do_not_specialize=["M", "N", "batch_stride", "row_stride", "column_stride"],
    do_not_specialize_on_alignment=["x"],
)
def transpose(x, y, M, N, batch_stride, row_stride, column_stride, BM: tl.constexpr, BN: tl.constexpr):
    batch = tl.program_id(2).to(tl.int64)
    rows = tl.program_id(1).to(tl.int64) * BM + tl.arange(0, BM)
    columns = tl.program_id(0).to(tl.int64) * BN + tl.arange(0, BN)

    source = x + batch * batch_stride + rows[:, None] * row_stride + columns[None, :] * column_stride
    tile = tl.load(source, mask=(rows[:, None] < M) & (columns[None, :] < N))
    target = y + (batch * N + columns[:, None]) * M + rows[None, :]
    tl.store(target, tl.trans(tile), mask=(columns[:, None] < N) & (rows[None, :] < M))


def kernel(x):
    B, M, N = x.shape
    y = torch.empty((B, N, M), dtype=x.dtype, device=x.device)
    grid = (triton.cdiv(N, BLOCK_N), triton.cdiv(M, BLOCK_M), B)
    transpose[grid](x, y, M, N, *x.stride(), BM=BLOCK_M, BN=BLOCK_N, num_warps=4)
    return y
