import torch

from mutkern import launch

THREADS = 128


def kernel(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    launch("block.cu", f"softmax<{THREADS}>", len(x), THREADS, x, y, x.shape[-1])
    return y
