import torch
import triton
import triton.language as tl

BINS = 128
BIN_WIDTH = 0.5
CHUNK = 256
BLOCK = 128


@triton.jit(do_not_specialize=["n"], do_not_specialize_on_alignment=["x"])
def histogram(x, counts, n, bins_per_unit, BINS: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr):
    begin = tl.program_id(0) * CHUNK
    end = tl.minimum(begin + CHUNK, n)

    local = tl.zeros((BINS,), dtype=tl.int32)
    for start in range(begin, end, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        values = tl.load(x + offsets, mask=offsets < end)
        bins = tl.minimum(tl.maximum((values * bins_per_unit).to(tl.int32), 0), BINS - 1)
        local += tl.histogram(bins, BINS, mask=offsets < end)
    tl.atomic_add(counts + tl.arange(0, BINS), local, sem="relaxed")


def kernel(x):
    x = x.contiguous()
    n = len(x)
    counts = torch.zeros(BINS, dtype=torch.int32, device=x.device)
    grid = (triton.cdiv(n, CHUNK),)
    histogram[grid](x, counts, n, 1 / BIN_WIDTH, BINS=BINS, CHUNK=CHUNK, BLOCK=BLOCK, num_warps=2)
    return counts
