"""A program updates BLOCK_V rows of one head's state, in two passes over the key channels."""

import torch
import triton
import triton.language as tl

BLOCK_V = 16
BLOCK_K = 32


@triton.jit(
    do_not_specialize=["H", "group", "K", "V"],
    do_not_specialize_on_alignment=["q", "k", "v", "A_log", "a", "dt_bias", "b"],
)
def gdn_decode(
    q, k, v, state, A_log, a, dt_bias, b, output, new_state, H, group, K, V, scale,
    BV: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(1)
    batch = tl.program_id(2)
    key_head = batch * H + head // group
    value_head = batch * H * group + head
    rows = tl.program_id(0) * BV + tl.arange(0, BV)
    in_value = rows < V
    cells = value_head * V + rows

    x = tl.load(a + value_head).to(tl.float32) + tl.load(dt_bias + head)
    softplus = tl.where(x > 20.0, x, tl.log(1.0 + tl.exp(x)))
    decay = tl.exp(-tl.exp(tl.load(A_log + head)) * softplus)
    beta = tl.sigmoid(tl.load(b + value_head).to(tl.float32))

    recalled = tl.zeros((BV,), dtype=tl.float32)
    for first in range(0, K, BK):
        channels = first + tl.arange(0, BK)
        in_key = channels < K
        in_state = in_value[:, None] & in_key[None, :]
        key = tl.load(k + key_head * K + channels, mask=in_key, other=0.0).to(tl.float32)
        tile = tl.load(state + cells[:, None] * K + channels[None, :], mask=in_state, other=0.0)
        recalled += tl.sum(tile * key[None, :], axis=1)
    value = tl.load(v + cells, mask=in_value, other=0.0).to(tl.float32)
    update = beta * (value - decay * recalled)

    answer = tl.zeros((BV,), dtype=tl.float32)
    for first in range(0, K, BK):
        channels = first + tl.arange(0, BK)
        in_key = channels < K
        in_state = in_value[:, None] & in_key[None, :]
        offsets = cells[:, None] * K + channels[None, :]
        query = tl.load(q + key_head * K + channels, mask=in_key, other=0.0).to(tl.float32)
        key = tl.load(k + key_head * K + channels, mask=in_key, other=0.0).to(tl.float32)
        tile = decay * tl.load(state + offsets, mask=in_state, other=0.0) + update[:, None] * key[None, :]
        tl.store(new_state + offsets, tile, mask=in_state)
        answer += tl.sum(tile * query[None, :], axis=1)
    tl.store(output + cells, answer * scale, mask=in_value)


def kernel(q, k, v, state, A_log, a, dt_bias, b, scale):
    B, _, H, K = q.shape
    HV, V = v.shape[2:]
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    gates = (A_log.contiguous(), a.contiguous(), dt_bias.contiguous(), b.contiguous())
    scale = float(scale) or K**-0.5
    output = torch.empty_like(v)
    new_state = torch.empty_like(state)
    grid = (triton.cdiv(V, BLOCK_V), HV, B)
    args = (q, k, v, state, *gates, output, new_state, H, HV // H, K, V, scale)
    gdn_decode[grid](*args, BV=BLOCK_V, BK=BLOCK_K, num_warps=2)
    return output, new_state
