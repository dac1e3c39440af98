import torch
import triton
import triton.language as tl

BLOCK = 64
WINDOW = 7
STEP = 2
PAD = 3


@triton.jit(
    do_not_specialize=["C", "L", "out_length", "batch_stride", "channel_stride", "time_stride"],
    do_not_specialize_on_alignment=["x"],
)
def avg_pool1d(
    x,
    y,
    C,
    L,
    out_length,
    window,
    step,
    pad,
    batch_stride,
    channel_stride,
    time_stride,
    BLOCK: tl.constexpr,
    TAPS: tl.constexpr,
):
    batch = tl.program_id(2).to(tl.int64)
    channel = tl.program_id(1).to(tl.int64)
    positions = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    taps = tl.arange(0, TAPS)[None, :]
    x += batch * batch_stride + channel * channel_stride

    sources = positions[:, None] * step - pad + taps
    counted = (taps < window) & (sources >= 0) & (sources < L)
    values = tl.load(x + sources.to(tl.int64) * time_stride, mask=counted, other=0.0)
    mean = tl.sum(values, axis=1) / tl.sum(counted.to(tl.float32), axis=1)
    tl.store(y + (batch * C + channel) * out_length + positions, mean, mask=positions < out_length)


def kernel(x):
    B, C, L = x.shape
    out_length = (L + 2 * PAD - WINDOW) // STEP + 1
    y = torch.empty((B, C, out_length), dtype=x.dtype, device=x.device)
    grid = (triton.cdiv(out_length, BLOCK), C, B)
    args = (x, y, C, L, out_length, WINDOW, STEP, PAD, *x.stride())
    avg_pool1d[grid](*args, BLOCK=BLOCK, TAPS=triton.next_power_of_2(WINDOW), num_warps=2)
    return y
