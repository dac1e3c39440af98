import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

ROWS = 4
BLOCK = 64


@triton.jit(
    do_not_specialize=["split_stride", "row_stride", "S", "M", "D"],
    do_not_specialize_on_alignment=["partial_lse"],
)
def merge_attention(
    partial, partial_lse, o, lse, split_stride, row_stride, S, M, D, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (rows < M) & (channels < D)
    lse_pointers = partial_lse + rows.to(tl.int64) * row_stride

    # The leading split's weight of 1 stays out of `rest`, where it would swallow small ones.
    top = tl.full((ROWS, 1), -float("inf"), dtype=tl.float32)
    rest = tl.zeros((ROWS, 1), dtype=tl.float32)
    acc = tl.zeros((ROWS, BLOCK), dtype=tl.float32)
    for split in range(S):
        own = tl.load(lse_pointers, mask=rows < M, other=0.0)
        values = tl.load(partial + (split * M + rows) * D + channels, mask=mask)
        new_top = tl.maximum(top, own)
        rescale = tl.exp(top - new_top)
        weight = tl.exp(own - new_top)
        rest = tl.where(own > top, (rest + 1.0) * rescale, rest + weight)
        acc = acc * rescale + weight * values
        top = new_top
        lse_pointers += split_stride

    tl.store(o + rows * D + channels, (acc / (1.0 + rest)).to(tl.bfloat16), mask=mask)
    if tl.program_id(1) == 0:
        tl.store(lse + rows, top + libdevice.log1p(rest), mask=rows < M)


def kernel(partial, partial_lse):
    S, M, D = partial.shape
    o = torch.empty((M, D), dtype=partial.dtype, device=partial.device)
    lse = torch.empty(M, dtype=torch.float32, device=partial.device)
    grid = (triton.cdiv(M, ROWS), triton.cdiv(D, BLOCK))
    args = (partial, partial_lse, o, lse, partial_lse.stride(0), partial_lse.stride(1), S, M, D)
    merge_attention[grid](*args, ROWS=ROWS, BLOCK=BLOCK, num_warps=2)
    return o, lse
