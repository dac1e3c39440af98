import torch
import triton
import triton.language as tl

BLOCK = 512


@triton.jit(do_not_specialize=["total", "n"], do_not_specialize_on_alignment=["x", "bias"])
def bias_gelu(x, bias, y, total, n, BLOCK: tl.constexpr):
    cells = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = cells < total
    z = tl.load(x + cells, mask=mask).to(tl.float32) + tl.load(bias + cells % n)
    inner = 0.7978845608028654 * (z + 0.044715 * z * z * z)
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
    tl.store(y + cells, z * tl.sigmoid(2.0 * inner), mask=mask)


def kernel(x, bias):
    x, bias = x.contiguous(), bias.contiguous()
    y = torch.empty_like(x)
    grid = (triton.cdiv(x.numel(), BLOCK),)
    bias_gelu[grid](x, bias, y, x.numel(), x.shape[1], BLOCK=BLOCK, num_warps=2)
    return y
