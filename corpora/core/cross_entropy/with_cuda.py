import torch

from mutkern import launch

THREADS = 64
IGNORE_INDEX = -100
SMOOTHING = 0.1


def kernel(logits, labels):
    labels = labels.contiguous()
    M, V = logits.shape
    loss = torch.empty(M, dtype=torch.float32, device=logits.device)
    args = (logits, logits.stride(0), logits.stride(1), labels, loss, V, IGNORE_INDEX, SMOOTHING)
    launch("kernels.cu", f"cross_entropy<{THREADS}>", M, THREADS, *args)
    return loss
