"""The indexer of DeepSeek sparse attention: each sequence's best tokens in a paged fp8 cache.

A token scores sum_h weights[h] max(0, q[h] . key). The answer is the best min(topk, length) tokens as
page * S + slot, in any order, and then -1. The contest has H = 64, D = 128, S = 64 and K = 2048.

There the count K is the shape of no input, so one input is added after the contest's five: the scalar
`topk`, which always equals K. A row of the block table has M pages, and the cache has X - 1 more.
"""

import torch

from mutkern import Custom, Dim, Implementation, Integers, Problem, Range, Tensor

FP8 = torch.float8_e4m3fn


def packed_cache(x):
    """Whatever its shape says, a page holds all its fp8 keys and then a float32 scale for each token."""
    keys = (448 * x[..., :-4]).float().to(FP8)
    scales = ((100 * x[..., -1].abs() + 1e-4) / 448).float()
    parts = [part.flatten().view(torch.int8).view(len(x), -1) for part in (keys, scales)]
    return torch.cat(parts, dim=1).view(x.shape)


def score_tokens(q, cache, weights, seq_lens, block_table):
    """For each place in each sequence: its score, or -inf past the end, and its index in the cache."""
    (B, _, D), S = q.shape, cache.shape[1]
    pages = cache.flatten(1)[block_table.long()]
    keys = pages[..., : S * D].contiguous().view(FP8).double().view(B, -1, D)
    scales = pages[..., S * D :].contiguous().view(torch.float32).double().view(B, 1, -1)
    scores = (weights[..., None] * (q @ keys.mT * scales).relu()).sum(1)
    past_end = torch.arange(scores.shape[1]) >= seq_lens[:, None]
    indices = (block_table[..., None].long() * S + torch.arange(S)).flatten(1)
    return scores.masked_fill(past_end, -torch.inf), indices.masked_fill(past_end, -1)


def reference(q_index_fp8, k_index_cache_fp8, weights, seq_lens, block_table, topk):
    scores, indices = score_tokens(q_index_fp8, k_index_cache_fp8, weights, seq_lens, block_table)
    best = indices.gather(1, scores.argsort(descending=True)[:, : int(topk)])
    return torch.nn.functional.pad(best, (0, int(topk) - best.shape[1]), value=-1).int()


def sorted_scores(chosen, q, cache, weights, seq_lens, block_table, topk):
    """The scores of the chosen tokens from the best down, with 0 for padding. Order and ties are free."""
    chosen = chosen.long()
    padding = torch.arange(int(topk)) >= seq_lens[:, None]
    if not torch.equal(chosen == -1, padding):
        raise ValueError("a row must have min(topk, length) tokens and then -1")
    scores, indices = score_tokens(q, cache, weights, seq_lens, block_table)
    indices, order = indices.sort()
    places = torch.searchsorted(indices, chosen).clamp(max=indices.shape[1] - 1)
    if ((indices.gather(1, places) != chosen) & ~padding).any():
        raise ValueError("an index is not a token of its sequence")
    ordered = chosen.sort().values
    if ((ordered.diff() == 0) & (ordered[:, 1:] >= 0)).any():
        raise ValueError("a token occurs twice")
    found = scores.gather(1, order.gather(1, places)).masked_fill(padding, -torch.inf)
    return found.sort(descending=True).values.masked_fill(padding, 0)


problem = Problem(
    name="dsa_indexer",
    dims={
        "H": Dim(1, 64, tile=2),
        "K": Dim(1, 2048, tile=32),
        "D": Dim(16, 128, tile=16, multiple_of=16),
        "S": Dim(1, 64, tile=4),
        "M": Dim(1, 128, tile=4),
        "B": Dim(1, 32),
        "X": Dim(1, 12000),
    },
    inputs={
        "q_index_fp8": Tensor("B H D", Range(-448, 448), dtype=FP8, contiguous=True),
        "k_index_cache_fp8": Tensor("M+X-1 S 1 D+4", Custom(packed_cache), dtype=torch.int8, contiguous=True),
        "weights": Tensor("B H", Range(-10, 10)),
        "seq_lens": Tensor("B", Integers(0, "M*S"), dtype=torch.int32),
        "block_table": Tensor("B M", Integers(0, "M+X-2", distinct=True), dtype=torch.int32),
        "topk": Tensor("", Integers("K", "K"), dtype=torch.int32),
    },
    outputs={"topk_indices": Tensor("B K", dtype=torch.int32, compare_by=sorted_scores)},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"WARPS": (1, 4), "THREADS": (32, 256)}),
    ],
    max_work=2**23,
)
