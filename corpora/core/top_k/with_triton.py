import torch
import triton
import triton.language as tl

K = 4
BLOCK = 64


@triton.jit(do_not_specialize=["N"], do_not_specialize_on_alignment=["scores"])
def top_k(scores, values, indices, N, K: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    scores += row * N

    # Scores are ordered by value and then by index. Each pass finds the first after the last winner.
    last = float("inf")
    last_index = 0
    for rank in range(K):
        best = tl.full((BLOCK,), -float("inf"), dtype=tl.float32)
        best_index = tl.zeros((BLOCK,), dtype=tl.int32)
        for start in range(0, N, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            block = tl.load(scores + columns, mask=columns < N, other=-float("inf"))
            remaining = (block < last) | ((block == last) & (columns > last_index))
            better = remaining & (block > best)
            best = tl.where(better, block, best)
            best_index = tl.where(better, columns, best_index)
        last = tl.max(best, axis=0)
        last_index = tl.min(tl.where(best == last, best_index, N), axis=0)
        tl.store(values + row * K + rank, last)
        tl.store(indices + row * K + rank, last_index)


def kernel(scores):
    M, N = scores.shape
    scores = scores.contiguous()
    values = torch.empty((M, K), dtype=scores.dtype, device=scores.device)
    indices = torch.empty((M, K), dtype=torch.int32, device=scores.device)
    top_k[(M,)](scores, values, indices, N, K=K, BLOCK=BLOCK, num_warps=1)
    return values, indices
