import torch
import triton
import triton.language as tl


@triton.jit
def gelu(x, y, n, BLOCK: tl.constexpr):
    cells = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + cells, mask=cells < n, other=0.0)
    tl.store(y + cells, 0.5 * values * (1.0 + tl.erf(values * 0.7071067811865476)), mask=cells < n)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        gelu[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), BLOCK=1024)
        return y
