import torch
import triton
import triton.language as tl

BLOCK_N = 8
BLOCK_D = 64


@triton.jit(
    do_not_specialize=["D", "row_stride", "column_stride"],
    do_not_specialize_on_alignment=["table", "indices", "offsets"],
)
def embedding_bag(
    table, indices, offsets, out, D, row_stride, column_stride, BN: tl.constexpr, BD: tl.constexpr
):
    bag = tl.program_id(0)
    columns = tl.program_id(1).to(tl.int64) * BD + tl.arange(0, BD)
    begin = tl.load(offsets + bag)
    end = tl.load(offsets + bag + 1)

    total = tl.zeros((BD,), dtype=tl.float32)
    count = 0
    for start in range(begin, end, BN):
        entries = start + tl.arange(0, BN)
        rows = tl.load(indices + entries, mask=entries < end, other=-1).to(tl.int64)
        valid = rows >= 0
        cells = rows[:, None] * row_stride + columns[None, :] * column_stride
        vectors = tl.load(table + cells, mask=valid[:, None] & (columns[None, :] < D), other=0.0)
        total += tl.sum(vectors.to(tl.float32), axis=0)
        count += tl.sum(valid.to(tl.int32), axis=0)
    mean = total / tl.maximum(count, 1)
    tl.store(out + bag * D + columns, mean.to(tl.float16), mask=columns < D)


def kernel(table, indices, offsets):
    B, D = len(offsets) - 1, table.shape[1]
    indices, offsets = indices.contiguous(), offsets.contiguous()
    out = torch.empty((B, D), dtype=table.dtype, device=table.device)
    grid = (B, triton.cdiv(D, BLOCK_D))
    embedding_bag[grid](table, indices, offsets, out, D, *table.stride(), BN=BLOCK_N, BD=BLOCK_D, num_warps=2)
    return out
