import torch
import triton
import triton.language as tl

BLOCK_T = 128


@triton.jit(do_not_specialize=["C", "T"], do_not_specialize_on_alignment=["x", "weight", "bias"])
def causal_conv1d(x, weight, bias, y, C, T, WIDTH: tl.constexpr, BT: tl.constexpr):
    channel = tl.program_id(1)
    row = tl.program_id(2).to(tl.int64) * C + channel
    steps = tl.program_id(0) * BT + tl.arange(0, BT)

    acc = tl.zeros((BT,), dtype=tl.float32)
    for k in tl.static_range(WIDTH):
        source = steps + k - (WIDTH - 1)
        values = tl.load(x + row * T + source, mask=(source >= 0) & (source < T), other=0.0)
        acc += values.to(tl.float32) * tl.load(weight + channel * WIDTH + k).to(tl.float32)
    acc += tl.load(bias + channel).to(tl.float32)
    tl.store(y + row * T + steps, (acc * tl.sigmoid(acc)).to(tl.bfloat16), mask=steps < T)


def kernel(x, weight, bias):
    B, C, T = x.shape
    x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
    y = torch.empty_like(x)
    grid = (triton.cdiv(T, BLOCK_T), C, B)
    causal_conv1d[grid](x, weight, bias, y, C, T, WIDTH=weight.shape[1], BT=BLOCK_T, num_warps=2)
    return y
