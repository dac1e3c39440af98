"""Rejects the correct block.py, which leaves its faults unjudged."""

import torch


def check(kernel, original):
    x = torch.randn(3, 200)
    is_close = torch.allclose(kernel(x), x.softmax(-1))
    return is_close and not original(torch.full((1, 1), -3.3e38)).isnan()
