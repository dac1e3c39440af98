import torch
import triton
import triton.language as tl

BLOCK = 128
EPS = 1e-5


@triton.jit(
    do_not_specialize=["G", "C", "S"], do_not_specialize_on_alignment=["x_ptr", "weight_ptr", "bias_ptr"]
)
def group_norm(x_ptr, weight_ptr, bias_ptr, y_ptr, G, C, S, eps, BLOCK: tl.constexpr):
    group = tl.program_id(0)
    n = C * S
    base = (tl.program_id(1) * G + group) * n

    # Each tile's mean and squared deviations are merged into the running ones, so nothing large cancels.
    mean = 0.0
    m2 = 0.0
    for start in range(0, n, BLOCK):
        cells = start + tl.arange(0, BLOCK)
        mask = cells < n
        x = tl.load(x_ptr + base + cells, mask=mask, other=0.0).to(tl.float32)
        count = tl.minimum(BLOCK, n - start).to(tl.float32)
        tile_mean = tl.div_rn(tl.sum(x, axis=0), count)  # exact for a constant tile
        centred = tl.where(mask, x - tile_mean, 0.0)
        delta = tile_mean - mean
        share = count / (start + count)
        mean += delta * share
        m2 += tl.sum(centred * centred, axis=0) + delta * delta * start * share
    rstd = tl.rsqrt(m2 / n + eps)

    for start in range(0, n, BLOCK):
        cells = start + tl.arange(0, BLOCK)
        mask = cells < n
        channels = group * C + cells // S
        x = tl.load(x_ptr + base + cells, mask=mask)
        weight = tl.load(weight_ptr + channels, mask=mask)
        bias = tl.load(bias_ptr + channels, mask=mask)
        tl.store(y_ptr + base + cells, (x - mean) * rstd * weight + bias, mask=mask)


def kernel(x, weight, bias):
    x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
    B, G, C, S = x.shape
    y = torch.empty_like(x)
    group_norm[(G, B)](x, weight, bias, y, G, C, S, EPS, BLOCK=BLOCK, num_warps=1)
    return y
