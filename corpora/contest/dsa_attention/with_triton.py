"""The latent is too wide for one tile, so one kernel writes the logits, and a second runs an online
softmax over them for each tile of output channels. The caches are read in place, whatever their strides.
"""

import math

import torch
import triton
import triton.language as tl

BLOCK_H = 16
BLOCK_N = 32
BLOCK_D = 32


@triton.jit
def add_products(total, queries, in_heads, keys, valid, width, channel_stride, BD: tl.constexpr):
    """Adds the dot products of the rows that `queries` and `keys` point to."""
    for first in range(0, width, BD):
        channels = first + tl.arange(0, BD)
        inside = channels < width
        query = tl.load(
            queries[:, None] + channels[None, :], mask=in_heads[:, None] & inside[None, :], other=0.0
        )
        offsets = channels.to(tl.int64) * channel_stride
        key = tl.load(keys[None, :] + offsets[:, None], mask=inside[:, None] & valid[None, :], other=0.0)
        total += tl.dot(query, key)
    return total


@triton.jit(
    do_not_specialize=[
        "H", "C", "R", "K", "page_size",
        "ckv_page_stride", "ckv_slot_stride", "ckv_channel_stride",
        "kpe_page_stride", "kpe_slot_stride", "kpe_channel_stride",
    ],
    do_not_specialize_on_alignment=["q_nope", "q_pe", "ckv", "kpe", "indices"],
)  # fmt: skip
def score_entries(
    q_nope, q_pe, ckv, kpe, indices, logits, H, C, R, K, page_size, scale,
    ckv_page_stride, ckv_slot_stride, ckv_channel_stride,
    kpe_page_stride, kpe_slot_stride, kpe_channel_stride,
    BH: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    entries = tl.program_id(0) * BN + tl.arange(0, BN)
    heads = tl.program_id(1) * BH + tl.arange(0, BH)
    token = tl.program_id(2)
    in_list = entries < K
    in_heads = heads < H
    rows = token * H + heads
    index = tl.load(indices + token * K + entries, mask=in_list, other=-1)
    valid = index >= 0
    page = (index // page_size).to(tl.int64)
    slot = (index % page_size).to(tl.int64)

    latent_keys = ckv + page * ckv_page_stride + slot * ckv_slot_stride
    rotary_keys = kpe + page * kpe_page_stride + slot * kpe_slot_stride
    total = tl.zeros((BH, BN), dtype=tl.float32)
    total = add_products(total, q_nope + rows * C, in_heads, latent_keys, valid, C, ckv_channel_stride, BD)
    total = add_products(total, q_pe + rows * R, in_heads, rotary_keys, valid, R, kpe_channel_stride, BD)
    cells = rows[:, None] * K + entries[None, :]
    tl.store(logits + cells, total * scale, mask=in_heads[:, None] & in_list[None, :])


@triton.jit(
    do_not_specialize=["H", "C", "K", "page_size", "page_stride", "slot_stride", "channel_stride"],
    do_not_specialize_on_alignment=["ckv", "indices"],
)
def attend(
    logits, ckv, indices, output, lse, H, C, K, page_size, page_stride, slot_stride, channel_stride,
    BH: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    channels = tl.program_id(0) * BD + tl.arange(0, BD)
    heads = tl.program_id(1) * BH + tl.arange(0, BH)
    token = tl.program_id(2)
    in_latent = channels < C
    in_heads = heads < H
    rows = token * H + heads
    columns = ckv + channels.to(tl.int64) * channel_stride

    top = tl.full((BH,), -float("inf"), dtype=tl.float32)
    total = tl.zeros((BH,), dtype=tl.float32)
    mixed = tl.zeros((BH, BD), dtype=tl.float32)
    for first in range(0, K, BN):
        entries = first + tl.arange(0, BN)
        index = tl.load(indices + token * K + entries, mask=entries < K, other=-1)
        valid = index >= 0
        cells = rows[:, None] * K + entries[None, :]
        scores = tl.load(logits + cells, mask=in_heads[:, None] & valid[None, :], other=-float("inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=1))
        # While all entries so far are padding, subtracting the maximum would give NaN.
        shift = tl.where(new_top == -float("inf"), 0.0, new_top)
        weights = tl.exp2(scores - shift[:, None])
        rescale = tl.exp2(top - shift)

        page = (index // page_size).to(tl.int64)
        slot = (index % page_size).to(tl.int64)
        offsets = page * page_stride + slot * slot_stride
        values = tl.load(
            columns[None, :] + offsets[:, None], mask=valid[:, None] & in_latent[None, :], other=0.0
        )
        mixed = mixed * rescale[:, None] + tl.dot(weights.to(tl.bfloat16), values)
        total = total * rescale + tl.sum(weights, axis=1)
        top = new_top

    result = mixed / tl.where(total > 0.0, total, 1.0)[:, None]
    tl.store(
        output + rows[:, None] * C + channels[None, :], result, mask=in_heads[:, None] & in_latent[None, :]
    )
    if tl.program_id(0) == 0:
        tl.store(lse + rows, top + tl.log2(total), mask=in_heads)


def kernel(q_nope, q_pe, ckv_cache, kpe_cache, sparse_indices, sm_scale):
    T, H, C = q_nope.shape
    _, page_size, R = kpe_cache.shape
    K = sparse_indices.shape[1]
    q_nope, q_pe, indices = q_nope.contiguous(), q_pe.contiguous(), sparse_indices.contiguous()
    logits = torch.empty((T, H, K), dtype=torch.float32, device=q_nope.device)
    output = torch.empty_like(q_nope)
    lse = torch.empty((T, H), dtype=torch.float32, device=q_nope.device)
    scale = float(sm_scale) * math.log2(math.e)  # the logits are in base 2
    options = {"BH": BLOCK_H, "BN": BLOCK_N, "BD": BLOCK_D, "num_warps": 2, "num_stages": 1}

    grid = (triton.cdiv(K, BLOCK_N), triton.cdiv(H, BLOCK_H), T)
    args = (q_nope, q_pe, ckv_cache, kpe_cache, indices, logits, H, C, R, K, page_size, scale)
    score_entries[grid](*args, *ckv_cache.stride(), *kpe_cache.stride(), **options)
    grid = (triton.cdiv(C, BLOCK_D), triton.cdiv(H, BLOCK_H), T)
    attend[grid](logits, ckv_cache, indices, output, lse, H, C, K, page_size, *ckv_cache.stride(), **options)
    return output, lse
