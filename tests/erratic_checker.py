"""Too loose on a round shape, and too strict on another: it both misses faults and kills controls."""

import torch


def check(kernel, original):
    x, small = torch.randn(4, 256), torch.randn(1, 1024) / 1e4
    is_close = torch.allclose(kernel(x), x.softmax(-1), rtol=1e-2, atol=1e-3)
    error = (kernel(small) - original(small)).abs().max()
    return bool(is_close and not 0 < error < 1e-9)
