import math

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

try:
    from triton.experimental.gluon.language.nvidia.hopper.tma import async_load
except ImportError:  # Triton 3.6 has other names
    from triton.experimental.gluon.language.nvidia.hopper.tma import async_copy_global_to_shared as async_load

BLOCK_M = 64
BLOCK_N = 64
STAGES = 2
LN2 = gl.constexpr(0.6931471805599453)


@gluon.jit
def produce(q, k, v, q_tile, k_tiles, v_tiles, q_full, full, empty, group, steps):
    DEPTH: gl.constexpr = k_tiles.shape[0]
    BM: gl.constexpr = q.block_type.shape[1]
    BN: gl.constexpr = k.block_type.shape[1]
    head = gl.program_id(1)
    kv_head = head // group
    mbarrier.expect(q_full, q.block_type.nbytes)
    async_load(q, [head, gl.program_id(0) * BM, 0], q_full, q_tile)
    for step in range(steps):
        stage = step % DEPTH
        phase = (step // DEPTH) & 1
        mbarrier.wait(empty.index(stage), phase ^ 1)
        mbarrier.expect(full.index(stage), k.block_type.nbytes + v.block_type.nbytes)
        async_load(k, [kv_head, step * BN, 0], full.index(stage), k_tiles.index(stage))
        async_load(v, [kv_head, step * BN, 0], full.index(stage), v_tiles.index(stage))


@gluon.jit
def consume(o, lse, q_tile, k_tiles, v_tiles, q_full, full, empty, T, scale, steps):
    DEPTH: gl.constexpr = k_tiles.shape[0]
    BM: gl.constexpr = q_tile.shape[1]
    BN: gl.constexpr = k_tiles.shape[2]
    D: gl.constexpr = q_tile.shape[2]
    score_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BN, 16])
    acc_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, D, 16])
    by_row: gl.constexpr = gl.SliceLayout(1, score_layout)
    first_row = gl.program_id(0) * BM
    rows = first_row + gl.arange(0, BM, layout=by_row)
    acc = gl.zeros((BM, D), dtype=gl.float32, layout=acc_layout)
    top = gl.full((BM,), -float("inf"), dtype=gl.float32, layout=by_row)
    total = gl.zeros((BM,), dtype=gl.float32, layout=by_row)

    mbarrier.wait(q_full, 0)
    for step in range(steps):
        stage = step % DEPTH
        phase = (step // DEPTH) & 1
        mbarrier.wait(full.index(stage), phase)
        keys = k_tiles.index(stage).reshape([BN, D]).permute((1, 0))
        scores = gl.zeros((BM, BN), dtype=gl.float32, layout=score_layout)
        scores = warpgroup_mma(q_tile.reshape([BM, D]), keys, scores, is_async=True)
        scores = warpgroup_mma_wait(0, deps=(scores,))
        tokens = step * BN + gl.arange(0, BN, layout=gl.SliceLayout(0, score_layout))
        scores = gl.where(tokens[None, :] <= rows[:, None], scores * scale, -float("inf"))

        # Every row sees key 0, so the maximum is finite from the first tile on.
        new_top = gl.maximum(top, gl.max(scores, axis=1))
        rescale = gl.exp2(top - new_top)
        weights = gl.exp2(scores - new_top[:, None])
        total = total * rescale + gl.sum(weights, axis=1)
        top = new_top
        acc = acc * gl.convert_layout(rescale, gl.SliceLayout(1, acc_layout))[:, None]
        operand = gl.convert_layout(weights.to(gl.float16), gl.DotOperandLayout(0, acc_layout, 2))
        acc = warpgroup_mma(operand, v_tiles.index(stage).reshape([BN, D]), acc, is_async=True)
        acc = warpgroup_mma_wait(0, deps=(acc,))
        mbarrier.arrive(empty.index(stage), count=1)

    first_cell = gl.program_id(1).to(gl.int64) * T
    gl.store(lse + first_cell + rows, (top + gl.log2(total)) * LN2, mask=rows < T)
    acc = acc / gl.convert_layout(total, gl.SliceLayout(1, acc_layout))[:, None]
    acc_rows = first_row + gl.arange(0, BM, layout=gl.SliceLayout(1, acc_layout))[:, None]
    channels = gl.arange(0, D, layout=gl.SliceLayout(0, acc_layout))[None, :]
    gl.store(o + (first_cell + acc_rows) * D + channels, acc.to(gl.float16), mask=acc_rows < T)


@gluon.jit(do_not_specialize=["group", "T"])
def attention(q, k, v, o, lse, group, T, scale, DEPTH: gl.constexpr):
    BM: gl.constexpr = q.block_type.shape[1]
    BN: gl.constexpr = k.block_type.shape[1]
    D: gl.constexpr = q.block_type.shape[2]
    q_tile = gl.allocate_shared_memory(gl.float16, [1, BM, D], q.layout)
    k_tiles = gl.allocate_shared_memory(gl.float16, [DEPTH, 1, BN, D], k.layout)
    v_tiles = gl.allocate_shared_memory(gl.float16, [DEPTH, 1, BN, D], v.layout)
    q_full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    full = gl.allocate_shared_memory(gl.int64, [DEPTH, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [DEPTH, 1], mbarrier.MBarrierLayout())
    mbarrier.init(q_full, count=1)
    for stage in gl.static_range(DEPTH):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=1)

    steps = gl.cdiv(gl.minimum(gl.program_id(0) * BM + BM, T), BN)
    gl.warp_specialize(
        [
            (consume, (o, lse, q_tile, k_tiles, v_tiles, q_full, full, empty, T, scale, steps)),
            (produce, (q, k, v, q_tile, k_tiles, v_tiles, q_full, full, empty, group, steps)),
        ],
        [1],
        [40],
    )


def describe(x, block):
    return TensorDescriptor.from_tensor(x, block, gl.NVMMASharedLayout.get_default_for(block, gl.float16))


def kernel(q, k, v):
    heads, T, D = q.shape
    group = heads // k.shape[0]
    o = torch.empty_like(q)
    lse = torch.empty((heads, T), dtype=torch.float32, device=q.device)
    q_desc = describe(q, [1, BLOCK_M, D])
    k_desc = describe(k, [1, BLOCK_N, D])
    v_desc = describe(v, [1, BLOCK_N, D])
    scale = D**-0.5 * math.log2(math.e)  # scores are in base 2
    grid = (triton.cdiv(T, BLOCK_M), heads)
    attention[grid](q_desc, k_desc, v_desc, o, lse, group, T, scale, STAGES, num_warps=4)
    return o, lse
