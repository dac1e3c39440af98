import torch
import triton
import triton.language as tl

BLOCK_N = 8
BLOCK_D = 32


@triton.jit(
    do_not_specialize=["N", "D", "row_stride", "column_stride"],
    do_not_specialize_on_alignment=["indices", "rows"],
)
def scatter_add(out, indices, rows, N, D, row_stride, column_stride, BN: tl.constexpr, BD: tl.constexpr):
    sources = tl.program_id(0).to(tl.int64) * BN + tl.arange(0, BN)[:, None]
    columns = tl.program_id(1).to(tl.int64) * BD + tl.arange(0, BD)[None, :]
    inside = (sources < N) & (columns < D)
    targets = tl.load(indices + sources, mask=sources < N).to(tl.int64)
    values = tl.load(rows + sources * row_stride + columns * column_stride, mask=inside)
    tl.atomic_add(out + targets * D + columns, values, mask=inside, sem="relaxed")


def kernel(base, indices, rows):
    N, D = rows.shape
    indices = indices.contiguous()
    out = base.clone(memory_format=torch.contiguous_format)
    grid = (triton.cdiv(N, BLOCK_N), triton.cdiv(D, BLOCK_D))
    scatter_add[grid](out, indices, rows, N, D, *rows.stride(), BN=BLOCK_N, BD=BLOCK_D, num_warps=2)
    return out
