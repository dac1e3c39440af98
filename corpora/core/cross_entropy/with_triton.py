import torch
import triton
import triton.language as tl

BLOCK = 128
IGNORE_INDEX = -100
SMOOTHING = 0.1


@triton.jit(
    do_not_specialize=["row_stride", "column_stride", "n", "ignore_index"],
    do_not_specialize_on_alignment=["logits", "labels"],
)
def cross_entropy(
    logits, row_stride, column_stride, labels, loss, n, ignore_index, smoothing, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    label = tl.load(labels + row)
    if label == ignore_index:
        tl.store(loss + row, 0.0)
        return
    logits += row * row_stride

    top = -float("inf")
    weight_sum = 0.0
    logit_sum = 0.0
    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK).to(tl.int64)
        mask = columns < n
        x = tl.load(logits + columns * column_stride, mask=mask, other=-float("inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(x, axis=0))
        weight_sum = weight_sum * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top), axis=0)
        logit_sum += tl.sum(tl.where(mask, x, 0.0), axis=0)
        top = new_top

    # Relative to the largest logit, so that a small loss is not the difference of large numbers.
    target = tl.load(logits + label * column_stride) - top
    average = logit_sum / n - top
    tl.store(loss + row, tl.log(weight_sum) - (1.0 - smoothing) * target - smoothing * average)


def kernel(logits, labels):
    labels = labels.contiguous()
    M, V = logits.shape
    loss = torch.empty(M, dtype=torch.float32, device=logits.device)
    args = (logits, logits.stride(0), logits.stride(1), labels, loss, V, IGNORE_INDEX, SMOOTHING)
    cross_entropy[(M,)](*args, BLOCK=BLOCK, num_warps=1)
    return loss
