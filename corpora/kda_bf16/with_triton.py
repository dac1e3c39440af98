"""Kimi Delta Attention in chunks, on tensor cores. With G the base-2 log decay summed from the start of
the chunk, S the incoming state and M(x)[i][j] = sum_d x[i][d] k[j][d] 2^(G[i][d] - G[j][d]):

    u = (I + beta M(k))^-1 beta (v - (k 2^G) S')      with M(k) strictly lower triangular
    o = scale ((q 2^G) S' + M(q) u)                   with M(q) lower triangular
    S = S 2^G[last] + u' (k 2^(G[last] - G))

`prepare` and `invert` work on all chunks at once. Only `recur` has to take a sequence's chunks in order.
"""

import itertools
import math

import torch
import triton
import triton.language as tl

CHUNK = 16
BLOCK_K = 16
BLOCK_V = 16
LOWER_BOUND = -5.0
EPS = 1e-6


@triton.jit(do_not_specialize=["H", "K"], do_not_specialize_on_alignment=["q", "k", "g", "A_log", "dt_bias"])
def prepare(
    q, k, g, A_log, dt_bias, spans, q_faded, k_faded, k_carried, chunk_decay, key_scores, query_scores,
    H, K, gate_scale, eps, BT: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    chunk = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    steps = tl.arange(0, BT)
    tokens = tl.load(spans + 2 * chunk) + steps
    live = tokens < tl.load(spans + 2 * chunk + 1)
    rows = (tokens * H + head) * K

    q_squares = tl.zeros((BT,), dtype=tl.float32)
    k_squares = tl.zeros((BT,), dtype=tl.float32)
    for first in range(0, K, BK):
        channels = first + tl.arange(0, BK)
        cells = rows[:, None] + channels[None, :]
        inside = live[:, None] & (channels < K)[None, :]
        query = tl.load(q + cells, mask=inside, other=0.0).to(tl.float32)
        key = tl.load(k + cells, mask=inside, other=0.0).to(tl.float32)
        q_squares += tl.sum(query * query, axis=1)
        k_squares += tl.sum(key * key, axis=1)
    q_factor = tl.rsqrt(q_squares + eps)
    k_factor = tl.rsqrt(k_squares + eps)

    rate = tl.exp(tl.load(A_log + head))
    with_keys = tl.zeros((BT, BT), dtype=tl.float32)
    with_queries = tl.zeros((BT, BT), dtype=tl.float32)
    for first in range(0, K, BK):
        channels = first + tl.arange(0, BK)
        in_key = channels < K
        cells = rows[:, None] + channels[None, :]
        inside = live[:, None] & in_key[None, :]
        query = tl.load(q + cells, mask=inside, other=0.0).to(tl.float32) * q_factor[:, None]
        key = tl.load(k + cells, mask=inside, other=0.0).to(tl.float32) * k_factor[:, None]
        raw = tl.load(g + cells, mask=inside, other=0.0).to(tl.float32)
        bias = tl.load(dt_bias + head * K + channels, mask=in_key, other=0.0)
        # Rows past the end of the sequence must not decay the state.
        log_decay = tl.where(live[:, None], gate_scale * tl.sigmoid(rate * (raw + bias[None, :])), 0.0)
        running = tl.cumsum(log_decay, axis=0)
        whole = tl.sum(log_decay, axis=0)

        fade = tl.exp2(running)
        tl.store(q_faded + cells, query * fade, mask=inside)
        tl.store(k_faded + cells, key * fade, mask=inside)
        tl.store(k_carried + cells, key * tl.exp2(whole[None, :] - running), mask=inside)
        tl.store(chunk_decay + (chunk * H + head) * K + channels, tl.exp2(whole), mask=in_key)

        # A matrix product needs 2^(G[i] - G[j]) as two factors. Measured from half the chunk's decay,
        # neither passes e^80 in a chunk of 32. Products above the diagonal may overflow, and are dropped.
        centred = running - 0.5 * whole[None, :]
        later = tl.exp2(centred)
        earlier = tl.trans((key * tl.exp2(-centred)).to(tl.bfloat16))
        with_keys += tl.dot((key * later).to(tl.bfloat16), earlier)
        with_queries += tl.dot((query * later).to(tl.bfloat16), earlier)

    square = ((chunk * H + head) * BT + steps[:, None]) * BT + steps[None, :]
    tl.store(key_scores + square, tl.where(steps[None, :] < steps[:, None], with_keys, 0.0))
    tl.store(query_scores + square, tl.where(steps[None, :] <= steps[:, None], with_queries, 0.0))


@triton.jit(do_not_specialize=["H"], do_not_specialize_on_alignment=["beta"])
def invert(key_scores, beta, spans, solvers, H, BT: tl.constexpr):
    """Writes (I + beta M(k))^-1 beta, by forward substitution in float32. A power series would need fewer
    steps, but its terms cancel badly when keys repeat."""
    chunk = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    steps = tl.arange(0, BT)
    start = tl.load(spans + 2 * chunk)
    count = (tl.load(spans + 2 * chunk + 1) - start).to(tl.int32)
    corner = (chunk * H + head) * BT * BT

    solver = tl.zeros((BT, BT), dtype=tl.float32)
    for i in range(count):
        scores = tl.load(key_scores + corner + i * BT + steps)
        strength = tl.sigmoid(tl.load(beta + (start + i) * H + head).to(tl.float32))
        row = strength * (tl.where(steps == i, 1.0, 0.0) - tl.sum(scores[:, None] * solver, axis=0))
        solver = tl.where(steps[:, None] == i, row[None, :], solver)
    tl.store(solvers + corner + steps[:, None] * BT + steps[None, :], solver)


@triton.jit(
    do_not_specialize=["H", "K", "V"], do_not_specialize_on_alignment=["v", "initial_state", "cu_seqlens"]
)
def recur(
    q_faded, k_faded, k_carried, chunk_decay, solvers, query_scores, v, initial_state, cu_seqlens,
    first_chunks, output, final_state, H, K, V, scale, BT: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    """A program keeps BV value channels of one state in registers, with the key axis first."""
    head = tl.program_id(1)
    sequence = tl.program_id(2).to(tl.int64)
    steps = tl.arange(0, BT)
    channels = tl.arange(0, BK)
    columns = tl.program_id(0) * BV + tl.arange(0, BV)
    in_key = channels < K
    in_value = columns < V
    in_state = in_key[:, None] & in_value[None, :]
    state_cells = ((sequence * H + head) * V + columns[None, :]) * K + channels[:, None]
    state = tl.load(initial_state + state_cells, mask=in_state, other=0.0)

    end = tl.load(cu_seqlens + sequence + 1)
    chunk = tl.load(first_chunks + sequence)
    for start in range(tl.load(cu_seqlens + sequence), end, BT):
        tokens = start + steps
        live = tokens < end
        rows = tokens * H + head
        key_cells = rows[:, None] * K + channels[None, :]
        key_mask = live[:, None] & in_key[None, :]
        value_cells = rows[:, None] * V + columns[None, :]
        value_mask = live[:, None] & in_value[None, :]
        square = ((chunk * H + head) * BT + steps[:, None]) * BT + steps[None, :]
        rounded = state.to(tl.bfloat16)

        value = tl.load(v + value_cells, mask=value_mask, other=0.0).to(tl.float32)
        surprise = value - tl.dot(tl.load(k_faded + key_cells, mask=key_mask, other=0.0), rounded)
        update = tl.dot(tl.load(solvers + square), surprise.to(tl.bfloat16)).to(tl.bfloat16)

        answer = tl.dot(tl.load(q_faded + key_cells, mask=key_mask, other=0.0), rounded)
        answer += tl.dot(tl.load(query_scores + square), update)
        tl.store(output + value_cells, answer * scale, mask=value_mask)

        decay = tl.load(chunk_decay + (chunk * H + head) * K + channels, mask=in_key, other=0.0)
        carried = tl.load(k_carried + key_cells, mask=key_mask, other=0.0)
        state = state * decay[:, None] + tl.dot(tl.trans(carried), update)
        chunk += 1
    tl.store(final_state + state_cells, state, mask=in_state)


def split_into_chunks(cu_seqlens):
    """Each chunk's start and end, and each sequence's first chunk. No chunk spans two sequences."""
    spans, first_chunks = [], []
    for begin, end in itertools.pairwise(cu_seqlens.tolist()):
        first_chunks.append(len(spans))
        spans += [(start, min(start + CHUNK, end)) for start in range(begin, end, CHUNK)]
    return cu_seqlens.new_tensor(spans), cu_seqlens.new_tensor(first_chunks)


def kernel(q, k, v, g, beta, A_log, dt_bias, scale, initial_state, cu_seqlens):
    N, H, V, K = initial_state.shape
    q, k, v, g, beta = q.contiguous(), k.contiguous(), v.contiguous(), g.contiguous(), beta.contiguous()
    A_log, dt_bias = A_log.contiguous(), dt_bias.contiguous()
    initial_state, cu_seqlens = initial_state.contiguous(), cu_seqlens.contiguous()
    spans, first_chunks = split_into_chunks(cu_seqlens)
    chunks = len(spans)
    q_faded, k_faded, k_carried = torch.empty_like(q), torch.empty_like(k), torch.empty_like(k)
    chunk_decay = torch.empty((chunks, H, K), dtype=torch.float32, device=q.device)
    key_scores = torch.empty((chunks, H, CHUNK, CHUNK), dtype=torch.float32, device=q.device)
    query_scores = torch.empty_like(key_scores, dtype=torch.bfloat16)
    solvers = torch.empty_like(query_scores)
    output = torch.empty_like(v)
    final_state = torch.empty_like(initial_state)

    faded = (q_faded, k_faded, k_carried, chunk_decay)
    gate_scale = LOWER_BOUND * math.log2(math.e)
    args = (q, k, g, A_log, dt_bias, spans, *faded, key_scores, query_scores, H, K, gate_scale, EPS)
    prepare[chunks, H](*args, BT=CHUNK, BK=BLOCK_K, num_warps=2, num_stages=1)
    invert[chunks, H](key_scores, beta, spans, solvers, H, BT=CHUNK, num_warps=1)

    args = (*faded, solvers, query_scores, v, initial_state, cu_seqlens, first_chunks, output, final_state)
    tiles = {"BT": CHUNK, "BK": max(32, triton.next_power_of_2(K)), "BV": BLOCK_V}
    recur[triton.cdiv(V, BLOCK_V), H, N](*args, H, K, V, float(scale), **tiles, num_warps=2, num_stages=1)
    return output, final_state
