import torch
from modes import Mode

MATRICES = {}


def kernel(a, x, mode=Mode.LOWER, floor=None, *, steps, return_least=False):
    if mode not in MATRICES:
        MATRICES[mode] = (lambda m: m + m.tril(-1).T) if mode is Mode.SYMMETRIC else (lambda m: m)
    y = x.float() @ MATRICES[mode](a.float())
    least = torch.ones(1)
    if floor is not None:
        y, least = torch.maximum(y, floor), floor.min()[None]
    steps.add_(1)
    return y.to(x.dtype), least if return_least else None
