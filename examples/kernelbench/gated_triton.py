import torch
import triton
import triton.language as tl


@triton.jit
def gate(x, bias, y, n, features, BLOCK: tl.constexpr):
    cells = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + cells, mask=cells < n, other=0.0)
    shifted = values + tl.load(bias + cells % features)
    tl.store(y + cells, tl.maximum(values, 0.0) / (1.0 + tl.exp(-shifted)), mask=cells < n)


class ModelNew(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.randn(features))

    def forward(self, x):
        assert x.is_cuda
        y = torch.empty_like(x)
        gate[(triton.cdiv(x.numel(), 256),)](x, self.bias, y, x.numel(), x.shape[1], BLOCK=256)
        return y
