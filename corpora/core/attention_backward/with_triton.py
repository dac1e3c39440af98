import torch
import triton
import triton.language as tl

BLOCK_M = 16
BLOCK_N = 16
TINY = tl.constexpr(1e-30)


@triton.jit
def scaled_dot(a, b):
    # Small gradients would underflow in fp16, so each row of a goes in as a share of its peak.
    peak = tl.maximum(tl.max(tl.abs(a), axis=1), TINY)[:, None]
    return tl.dot((a / peak).to(tl.float16), b) * peak


@triton.jit(do_not_specialize=["T", "S"])
def query_gradient(
    q, k, v, do, lse, delta, dq, T, S, scale, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
):
    head = tl.program_id(1)
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    channels = tl.arange(0, D)[None, :]
    cells = (head * T + rows) * D + channels
    queries = tl.load(q + cells, mask=rows < T, other=0.0)
    upstream = tl.load(do + cells, mask=rows < T, other=0.0)
    row_lse = tl.load(lse + head * T + rows, mask=rows < T, other=0.0)
    row_delta = tl.load(delta + head * T + rows, mask=rows < T, other=0.0)

    acc = tl.zeros((BM, D), dtype=tl.float32)
    for start in range(0, S, BN):
        tokens = start + tl.arange(0, BN)
        kv_cells = (head * S + tokens[:, None]) * D + channels
        keys = tl.load(k + kv_cells, mask=tokens[:, None] < S, other=0.0)
        values = tl.load(v + kv_cells, mask=tokens[:, None] < S, other=0.0)
        p = tl.exp(tl.dot(queries, tl.trans(keys)) * scale - row_lse)
        ds = p * (tl.dot(upstream, tl.trans(values)) - row_delta)
        acc += scaled_dot(ds, keys)  # keys past the end are zero, and add nothing
    tl.store(dq + cells, (acc * scale).to(tl.float16), mask=rows < T)


@triton.jit(do_not_specialize=["T", "S"])
def key_gradients(
    q, k, v, do, lse, delta, dk, dv, T, S, scale, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
):
    head = tl.program_id(1)
    tokens = tl.program_id(0) * BN + tl.arange(0, BN)[:, None]
    channels = tl.arange(0, D)[None, :]
    kv_cells = (head * S + tokens) * D + channels
    keys = tl.load(k + kv_cells, mask=tokens < S, other=0.0)
    values = tl.load(v + kv_cells, mask=tokens < S, other=0.0)

    dk_acc = tl.zeros((BN, D), dtype=tl.float32)
    dv_acc = tl.zeros((BN, D), dtype=tl.float32)
    for start in range(0, T, BM):
        rows = start + tl.arange(0, BM)
        cells = (head * T + rows[:, None]) * D + channels
        queries = tl.load(q + cells, mask=rows[:, None] < T, other=0.0)
        upstream = tl.load(do + cells, mask=rows[:, None] < T, other=0.0)
        # Queries past the end get no weight, or they would set the peak in scaled_dot.
        row_lse = tl.load(lse + head * T + rows, mask=rows < T, other=float("inf"))
        row_delta = tl.load(delta + head * T + rows, mask=rows < T, other=0.0)
        # Here p and ds are transposed: a row for each key.
        p = tl.exp(tl.dot(keys, tl.trans(queries)) * scale - row_lse[None, :])
        ds = p * (tl.dot(values, tl.trans(upstream)) - row_delta[None, :])
        dk_acc += scaled_dot(ds, queries)
        dv_acc += scaled_dot(p, upstream)
    tl.store(dk + kv_cells, (dk_acc * scale).to(tl.float16), mask=tokens < S)
    tl.store(dv + kv_cells, dv_acc.to(tl.float16), mask=tokens < S)


def kernel(q, k, v, do, lse, delta):
    H, T, D = q.shape
    S = k.shape[1]
    dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
    inputs = (q, k, v, do, lse, delta)
    scale = D**-0.5
    tiles = (D, BLOCK_M, BLOCK_N)
    query_gradient[(triton.cdiv(T, BLOCK_M), H)](*inputs, dq, T, S, scale, *tiles, num_warps=1, num_stages=1)
    key_gradients[(triton.cdiv(S, BLOCK_N), H)](
        *inputs, dk, dv, T, S, scale, *tiles, num_warps=1, num_stages=1
    )
    return dq, dk, dv
