import torch
import triton
import triton.language as tl

BLOCK = 64
EPS = 1e-5
MOMENTUM = 0.1


@triton.jit(do_not_specialize=["B", "C", "S"], do_not_specialize_on_alignment=["x_ptr"])
def statistics(
    x_ptr,
    running_mean,
    running_var,
    shifts,
    rstds,
    new_mean,
    new_var,
    B,
    C,
    S,
    momentum,
    eps,
    BLOCK: tl.constexpr,
):
    channel = tl.program_id(0)
    x_ptr += channel * S
    n = B * S

    # Values are measured from the channel's first, so that a large mean costs no precision.
    origin = tl.load(x_ptr)
    sums = tl.zeros([BLOCK], dtype=tl.float32)
    for start in range(0, n, BLOCK):
        i = start + tl.arange(0, BLOCK)
        sums += tl.load(x_ptr + i // S * C * S + i % S, mask=i < n, other=origin) - origin
    shift = tl.sum(sums, axis=0) / n

    squares = tl.zeros([BLOCK], dtype=tl.float32)
    for start in range(0, n, BLOCK):
        i = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + i // S * C * S + i % S, mask=i < n)
        centred = tl.where(i < n, x - origin - shift, 0.0)
        squares += centred * centred
    m2 = tl.sum(squares, axis=0)

    tl.store(shifts + channel, shift)
    tl.store(rstds + channel, tl.rsqrt(m2 / n + eps))
    keep = 1.0 - momentum
    tl.store(new_mean + channel, keep * tl.load(running_mean + channel) + momentum * (origin + shift))
    tl.store(new_var + channel, keep * tl.load(running_var + channel) + momentum * m2 / (n - 1))


@triton.jit(do_not_specialize=["C", "S"], do_not_specialize_on_alignment=["x_ptr"])
def normalise(x_ptr, weight, bias, shifts, rstds, y_ptr, C, S, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    channel = row % C
    positions = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = positions < S
    origin = tl.load(x_ptr + channel * S)
    centred = tl.load(x_ptr + row * S + positions, mask=mask) - origin - tl.load(shifts + channel)
    gain = tl.load(rstds + channel) * tl.load(weight + channel)
    tl.store(y_ptr + row * S + positions, centred * gain + tl.load(bias + channel), mask=mask)


def kernel(x, weight, bias, running_mean, running_var):
    x = x.contiguous()
    B, C, S = x.shape
    y = torch.empty_like(x)
    shifts, rstds = torch.empty_like(weight), torch.empty_like(weight)
    new_mean, new_var = torch.empty_like(running_mean), torch.empty_like(running_var)
    tensors = (x, running_mean, running_var, shifts, rstds, new_mean, new_var)
    statistics[(C,)](*tensors, B, C, S, MOMENTUM, EPS, BLOCK=BLOCK, num_warps=1)
    normalise[(B * C, triton.cdiv(S, BLOCK))](
        x, weight, bias, shifts, rstds, y, C, S, BLOCK=BLOCK, num_warps=1
    )
    return y, new_mean, new_var
