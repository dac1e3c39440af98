import torch
import triton
import triton.language as tl

BLOCK = 256


@triton.jit(
    do_not_specialize=["row_stride", "column_stride", "n", "levels"], do_not_specialize_on_alignment=["x"]
)
def bitonic_sort(x, values, indices, row_stride, column_stride, n, levels, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    slots = tl.arange(0, BLOCK)
    mask = slots < n
    keys = tl.load(x + row * row_stride + slots.to(tl.int64) * column_stride, mask=mask, other=float("inf"))
    origins = slots

    for level in range(levels):
        size = 2 << level
        ascending = (slots & size) == 0
        for step in range(level + 1):
            gap = 1 << (level - step)
            partners = slots ^ gap
            other_keys = tl.gather(keys, partners, axis=0)
            other_origins = tl.gather(origins, partners, axis=0)
            # Both comparisons are strict, so that two partners agree about a tie.
            wants_smaller = (slots < partners) == ascending
            swap = tl.where(wants_smaller, other_keys < keys, other_keys > keys)
            keys = tl.where(swap, other_keys, keys)
            origins = tl.where(swap, other_origins, origins)

    tl.store(values + row * n + slots, keys, mask=mask)
    tl.store(indices + row * n + slots, origins, mask=mask)


def kernel(x):
    M, N = x.shape
    values = torch.empty((M, N), dtype=x.dtype, device=x.device)
    indices = torch.empty((M, N), dtype=torch.int32, device=x.device)
    levels = (N - 1).bit_length()  # only the first 2**levels slots need sorting
    bitonic_sort[(M,)](x, values, indices, x.stride(0), x.stride(1), N, levels, BLOCK=BLOCK, num_warps=4)
    return values, indices
