import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

BLOCK = 128
IGNORE_INDEX = -100
SOFTCAP = 30.0


@triton.jit(
    do_not_specialize=["n", "ignore_index"], do_not_specialize_on_alignment=["dloss", "logits", "labels"]
)
def cross_entropy_backward(dloss, logits, labels, dlogits, n, ignore_index, softcap, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    label = tl.load(labels + row)
    logits += row * n
    dlogits += row * n

    # The cap bounds the exponents, so no maximum needs to be subtracted. The label's p - 1 is minus the
    # share of the other classes, which does not cancel as p nears 1.
    total = 0.0
    others = 0.0
    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        mask = columns < n
        x = tl.load(logits + columns, mask=mask)
        weights = tl.where(mask, tl.exp(softcap * libdevice.tanh(x / softcap)), 0.0)
        total += tl.sum(weights, axis=0)
        others += tl.sum(tl.where(columns == label, 0.0, weights), axis=0)
    scale = tl.where(label == ignore_index, 0.0, tl.load(dloss + row) / total)

    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        mask = columns < n
        z = tl.load(logits + columns, mask=mask) / softcap
        weights = tl.where(columns == label, -others, tl.exp(softcap * libdevice.tanh(z)))
        tail = tl.exp(-2.0 * tl.abs(z))  # 1 - tanh(z)^2 would cancel where the cap bites
        slope = 4.0 * tail / ((1.0 + tail) * (1.0 + tail))
        tl.store(dlogits + columns, scale * weights * slope, mask=mask)


def kernel(dloss, logits, labels):
    dloss, logits, labels = dloss.contiguous(), logits.contiguous(), labels.contiguous()
    M, V = logits.shape
    dlogits = torch.empty_like(logits)
    args = (dloss, logits, labels, dlogits, V, IGNORE_INDEX, SOFTCAP)
    cross_entropy_backward[(M,)](*args, BLOCK=BLOCK, num_warps=1)
    return dlogits
