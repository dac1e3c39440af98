"""Kimi Delta Attention token by token. A program keeps BLOCK_V columns of one head's state in registers."""

import torch
import triton
import triton.language as tl

BLOCK_V = 16


@triton.jit(
    do_not_specialize=["T", "H", "K", "V"],
    do_not_specialize_on_alignment=["q", "k", "v", "g", "beta", "initial_state", "o", "final_state"],
)
def kda_recurrent(
    q, k, v, g, beta, initial_state, o, final_state, T, H, K, V, scale, BK: tl.constexpr, BV: tl.constexpr
):
    head = tl.program_id(1)
    batch = tl.program_id(2).to(tl.int64)
    channels = tl.arange(0, BK)
    columns = tl.program_id(0) * BV + tl.arange(0, BV)
    in_key = channels < K
    in_value = columns < V
    in_state = in_key[:, None] & in_value[None, :]

    cells = ((batch * H + head) * K + channels[:, None]) * V + columns[None, :]
    state = tl.load(initial_state + cells, mask=in_state, other=0.0)
    for t in range(T):
        token = (batch * T + t) * H + head
        query = tl.load(q + token * K + channels, mask=in_key, other=0.0)
        key = tl.load(k + token * K + channels, mask=in_key, other=0.0)
        log_decay = tl.load(g + token * K + channels, mask=in_key, other=0.0)
        value = tl.load(v + token * V + columns, mask=in_value, other=0.0)
        strength = tl.load(beta + token)

        state *= tl.exp(log_decay)[:, None]
        update = strength * (value - tl.sum(state * key[:, None], axis=0))
        state += key[:, None] * update[None, :]
        answer = tl.sum(state * query[:, None], axis=0)
        tl.store(o + token * V + columns, answer * scale, mask=in_value)
    tl.store(final_state + cells, state, mask=in_state)


def kernel(q, k, v, g, beta, initial_state):
    B, T, H, K = q.shape
    V = v.shape[-1]
    q, k, v, g = q.contiguous(), k.contiguous(), v.contiguous(), g.contiguous()
    beta, initial_state = beta.contiguous(), initial_state.contiguous()
    o = torch.empty_like(v)
    final_state = torch.empty_like(initial_state)
    scale = K**-0.5
    grid = (triton.cdiv(V, BLOCK_V), H, B)
    tensors = (q, k, v, g, beta, initial_state, o, final_state)
    kda_recurrent[grid](*tensors, T, H, K, V, scale, BK=triton.next_power_of_2(K), BV=BLOCK_V, num_warps=1)
    return o, final_state
