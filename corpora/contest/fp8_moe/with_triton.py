"""A CUDA kernel queues the tokens for each local expert, and two grouped GEMMs work through the queues.

A tile never straddles two blocks of scales, so each product of tiles is scaled as a whole.
"""

import torch
import triton
import triton.language as tl

from mutkern import launch

WARPS = 4
BLOCK_M = 16
BLOCK_N = 32
BLOCK_K = 32
TOP_K = 8
EPS = 1e-20


@triton.jit(
    do_not_specialize=["T", "hidden_blocks", "inner_blocks", "steps"],
    do_not_specialize_on_alignment=["x_scale"],
)
def gate_and_up(
    x, x_scale, w, w_scale, counts, queues, activations, T, hidden_blocks, inner_blocks, steps,
    CHOICES: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    expert = tl.program_id(2)
    count = tl.load(counts + expert)
    if tl.program_id(0) * BM >= count:
        return
    block = steps * BK
    hidden = hidden_blocks * block
    inner = inner_blocks * block
    places = tl.program_id(0) * BM + tl.arange(0, BM)
    queued = places < count
    choices = tl.load(queues + expert * T + places, mask=queued, other=0)
    tokens = choices // CHOICES
    first_column = tl.program_id(1) * BN
    columns = first_column + tl.arange(0, BN)

    # The gate is the second half of an expert's rows.
    up_rows = w + (expert * 2 * inner + columns) * hidden
    gate_rows = up_rows + inner * hidden
    up_scales = w_scale + (expert * 2 * inner_blocks + first_column // block) * hidden_blocks
    gate_scales = up_scales + inner_blocks * hidden_blocks
    up = tl.zeros((BM, BN), dtype=tl.float32)
    gate = tl.zeros((BM, BN), dtype=tl.float32)
    for step in range(hidden_blocks * steps):
        channels = step * BK + tl.arange(0, BK)
        index = step // steps
        tile = tl.load(x + tokens[:, None] * hidden + channels[None, :])
        token_scale = tl.load(x_scale + index * T + tokens)
        up_tile = tl.load(up_rows[None, :] + channels[:, None])
        gate_tile = tl.load(gate_rows[None, :] + channels[:, None])
        up += tl.dot(tile, up_tile) * (token_scale * tl.load(up_scales + index))[:, None]
        gate += tl.dot(tile, gate_tile) * (token_scale * tl.load(gate_scales + index))[:, None]
    cells = choices[:, None] * inner + columns[None, :]
    tl.store(activations + cells, up * gate * tl.sigmoid(gate), mask=queued[:, None])


@triton.jit(do_not_specialize=["T", "hidden_blocks", "inner_blocks", "steps"])
def down(
    activations, w, w_scale, counts, queues, shares, output, T, hidden_blocks, inner_blocks, steps,
    CHOICES: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    expert = tl.program_id(2)
    count = tl.load(counts + expert)
    if tl.program_id(0) * BM >= count:
        return
    block = steps * BK
    hidden = hidden_blocks * block
    inner = inner_blocks * block
    places = tl.program_id(0) * BM + tl.arange(0, BM)
    queued = places < count
    choices = tl.load(queues + expert * T + places, mask=queued, other=0)
    first_column = tl.program_id(1) * BN
    columns = first_column + tl.arange(0, BN)

    rows = w + (expert * hidden + columns) * inner
    scales = w_scale + (expert * hidden_blocks + first_column // block) * inner_blocks
    total = tl.zeros((BM, BN), dtype=tl.float32)
    for step in range(inner_blocks * steps):
        channels = step * BK + tl.arange(0, BK)
        cells = choices[:, None] * inner + channels[None, :]
        tile = tl.load(activations + cells, mask=queued[:, None], other=0.0)
        # The operator does not round activations to fp8, so the weights are widened to meet them.
        weights = tl.load(rows[None, :] + channels[:, None]).to(tl.bfloat16)
        total += tl.dot(tile, weights) * tl.load(scales + step // steps)
    share = tl.load(shares + choices, mask=queued, other=0.0)
    targets = output + (choices // CHOICES)[:, None] * hidden + columns[None, :]
    tl.atomic_add(targets, total * share[:, None], mask=queued[:, None], sem="relaxed")


def kernel(
    routing_logits, routing_bias, hidden_states, hidden_states_scale,
    gemm1_weights, gemm1_weights_scale, gemm2_weights, gemm2_weights_scale,
    local_expert_offset, routed_scaling_factor,
):  # fmt: skip
    T, experts = routing_logits.shape
    L, hidden, inner = gemm2_weights.shape
    _, hidden_blocks, inner_blocks = gemm2_weights_scale.shape
    device = hidden_states.device
    counts = torch.zeros(L, dtype=torch.int32, device=device)
    queues = torch.empty((L, T), dtype=torch.int32, device=device)
    shares = torch.empty((T, TOP_K), dtype=torch.float32, device=device)
    activations = torch.empty((T, TOP_K, inner), dtype=torch.bfloat16, device=device)
    output = torch.zeros((T, hidden), dtype=torch.float32, device=device)

    tensors = (routing_logits.contiguous(), routing_bias.contiguous(), counts, queues, shares)
    scalars = (T, experts // 8, int(local_expert_offset), L, float(routed_scaling_factor), EPS)
    launch("kernels.cu", f"route<{WARPS}>", triton.cdiv(T, WARPS), 32 * WARPS, *tensors, *scalars)

    # Any expert may get every token. Programs past the end of a queue return at once.
    tiles = triton.cdiv(T, BLOCK_M)
    steps = hidden // hidden_blocks // BLOCK_K  # tiles in a block of scales
    sizes = (T, hidden_blocks, inner_blocks, steps)
    options = {"CHOICES": TOP_K, "BM": BLOCK_M, "BN": BLOCK_N, "BK": BLOCK_K, "num_warps": 2, "num_stages": 1}
    operands = (hidden_states, hidden_states_scale.contiguous(), gemm1_weights, gemm1_weights_scale)
    gate_and_up[tiles, inner // BLOCK_N, L](*operands, counts, queues, activations, *sizes, **options)
    operands = (activations, gemm2_weights, gemm2_weights_scale)
    down[tiles, hidden // BLOCK_N, L](*operands, counts, queues, shares, output, *sizes, **options)
    return output.to(torch.bfloat16)
