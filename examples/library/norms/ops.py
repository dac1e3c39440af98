import torch
import triton
import triton.language as tl


@triton.jit
def row_mean(values, n):
    return tl.sum(values, axis=0) / n


@triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["n"])})
@triton.jit
def forward_kernel(x, weight, y, scales, n, eps, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * n + columns, mask=columns < n, other=0.0)
    scale = tl.rsqrt(row_mean(values * values, n) + eps)
    tl.store(scales + row, scale)
    gains = tl.load(weight + columns, mask=columns < n, other=0.0)
    tl.store(y + row * n + columns, values * scale * gains, mask=columns < n)


@triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["n"])})
@triton.jit
def backward_kernel(dy, x, weight, scales, dx, n, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    scale = tl.load(scales + row)
    normal = tl.load(x + row * n + columns, mask=columns < n, other=0.0) * scale
    pull = tl.load(dy + row * n + columns, mask=columns < n, other=0.0)
    pull *= tl.load(weight + columns, mask=columns < n, other=0.0)
    result = (pull - normal * row_mean(pull * normal, n)) * scale
    tl.store(dx + row * n + columns, result, mask=columns < n)


class RmsNorm(torch.autograd.Function):
    """The weight is frozen."""

    @staticmethod
    def forward(ctx, x, weight, eps):
        assert x.is_cuda and weight.device == x.device
        x = x.contiguous()
        y, scales = torch.empty_like(x), torch.empty(len(x), device=x.device)
        forward_kernel[(len(x),)](x, weight, y, scales, x.shape[1], eps)
        ctx.save_for_backward(x, weight, scales)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight, scales = ctx.saved_tensors
        dx = torch.empty(x.shape, device="cuda")
        backward_kernel[(len(x),)](dy.contiguous(), x, weight, scales, dx, x.shape[1])
        return dx, None, None


@triton.autotune([triton.Config({"BLOCK": 128}), triton.Config({"BLOCK": 512})], key=["n"])
@triton.jit
def scale_kernel(x, y, factor, n, BLOCK: tl.constexpr):
    cells = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + cells, tl.load(x + cells, mask=cells < n) * factor, mask=cells < n)


def scale(x, factor):
    if not x.is_cuda:
        return x * factor
    y, n = torch.empty_like(x), x.numel()
    scale_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, factor, n)
    return y


@triton.jit
def shift_kernel(x, amount, n, BLOCK: tl.constexpr):
    cells = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + cells, tl.load(x + cells, mask=cells < n) + amount, mask=cells < n)
