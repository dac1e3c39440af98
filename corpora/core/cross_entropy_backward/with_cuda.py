import torch

from mutkern import launch

THREADS = 64
IGNORE_INDEX = -100
SOFTCAP = 30.0


def kernel(dloss, logits, labels):
    dloss, logits, labels = dloss.contiguous(), logits.contiguous(), labels.contiguous()
    M, V = logits.shape
    dlogits = torch.empty_like(logits)
    args = (dloss, logits, labels, dlogits, V, IGNORE_INDEX, SOFTCAP)
    launch("kernels.cu", f"cross_entropy_backward<{THREADS}>", M, THREADS, *args)
    return dlogits
