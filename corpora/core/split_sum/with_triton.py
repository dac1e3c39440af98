import torch
import triton
import triton.language as tl

BLOCK = 64
MIN_CHUNK = 256
MAX_SPLITS = 8


@triton.jit(do_not_specialize=["n", "splits"], do_not_specialize_on_alignment=["x"])
def sum_chunks(x, partials, n, splits, BLOCK: tl.constexpr):
    split = tl.program_id(0)
    row = tl.program_id(1)
    chunk = tl.cdiv(n, splits)
    first = split * chunk
    end = tl.minimum(first + chunk, n)

    # Kahan summation, because a lane may add tens of thousands of terms.
    total = tl.zeros([BLOCK], dtype=tl.float32)
    compensation = tl.zeros([BLOCK], dtype=tl.float32)
    for start in range(first, end, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        term = tl.load(x + row * n + columns, mask=columns < end, other=0.0) - compensation
        updated = total + term
        compensation = (updated - total) - term
        total = updated
    tl.store(partials + row * splits + split, tl.sum(total, axis=0))


@triton.jit(do_not_specialize=["splits"])
def sum_partials(partials, sums, splits, MAX_SPLITS: tl.constexpr):
    row = tl.program_id(0)
    slots = tl.arange(0, MAX_SPLITS)
    values = tl.load(partials + row * splits + slots, mask=slots < splits, other=0.0)
    tl.store(sums + row, tl.sum(values, axis=0))


def kernel(x):
    x = x.contiguous()
    M, N = x.shape
    splits = min(triton.cdiv(N, MIN_CHUNK), MAX_SPLITS)
    partials = torch.empty((M, splits), dtype=x.dtype, device=x.device)
    sums = torch.empty(M, dtype=x.dtype, device=x.device)
    sum_chunks[(splits, M)](x, partials, N, splits, BLOCK=BLOCK, num_warps=1)
    sum_partials[(M,)](partials, sums, splits, MAX_SPLITS=MAX_SPLITS, num_warps=1)
    return sums
