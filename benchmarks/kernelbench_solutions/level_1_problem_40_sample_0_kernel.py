import torch
import triton
import triton.language as tl


@triton.jit
def layer_norm(x, weight, bias, y, n, eps, BLOCK: tl.constexpr):
    start = tl.program_id(0) * n
    sums = tl.zeros([BLOCK], tl.float32)
    for first in range(0, n, BLOCK):
        cells = first + tl.arange(0, BLOCK)
        sums += tl.load(x + start + cells, mask=cells < n, other=0.0)
    mean = tl.sum(sums, axis=0) / n
    squares = tl.zeros([BLOCK], tl.float32)
    for first in range(0, n, BLOCK):
        cells = first + tl.arange(0, BLOCK)
        centred = tl.where(cells < n, tl.load(x + start + cells, mask=cells < n) - mean, 0.0)
        squares += centred * centred
    scale = tl.rsqrt(tl.sum(squares, axis=0) / n + eps)
    for first in range(0, n, BLOCK):
        cells = first + tl.arange(0, BLOCK)
        normal = (tl.load(x + start + cells, mask=cells < n) - mean) * scale
        result = normal * tl.load(weight + cells, mask=cells < n) + tl.load(bias + cells, mask=cells < n)
        tl.store(y + start + cells, result, mask=cells < n)


class ModelNew(torch.nn.Module):
    def __init__(self, normalized_shape):
        super().__init__()
        self.norm = torch.nn.LayerNorm(normalized_shape)

    def forward(self, x):
        y, norm = torch.empty_like(x), self.norm
        layer_norm[(len(x),)](x, norm.weight, norm.bias, y, norm.weight.numel(), norm.eps, BLOCK=256)
        return y
