import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

try:
    from triton.experimental.gluon.language.nvidia.hopper.tma import async_load, async_store
except ImportError:  # Triton 3.6 has other names
    from triton.experimental.gluon.language.nvidia.hopper.tma import async_copy_global_to_shared as async_load
    from triton.experimental.gluon.language.nvidia.hopper.tma import (
        async_copy_shared_to_global as async_store,
    )

BLOCK_M = 64
BLOCK_N = 64
BLOCK_K = 64
STAGES = 3


@gluon.jit
def produce(a, b, a_tiles, b_tiles, full, empty, first_row, first_column, steps):
    DEPTH: gl.constexpr = a_tiles.shape[0]
    BK: gl.constexpr = a.block_type.shape[1]
    for step in range(steps):
        stage = step % DEPTH
        phase = (step // DEPTH) & 1
        mbarrier.wait(empty.index(stage), phase ^ 1)
        mbarrier.expect(full.index(stage), a.block_type.nbytes + b.block_type.nbytes)
        async_load(a, [first_row, step * BK], full.index(stage), a_tiles.index(stage))
        async_load(b, [first_column, step * BK], full.index(stage), b_tiles.index(stage))


@gluon.jit
def consume(c, bias, a_tiles, b_tiles, full, empty, first_row, first_column, steps, N):
    DEPTH: gl.constexpr = a_tiles.shape[0]
    BM: gl.constexpr = c.block_type.shape[0]
    BN: gl.constexpr = c.block_type.shape[1]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BN, 16])
    acc = gl.zeros((BM, BN), dtype=gl.float32, layout=layout)
    for step in range(steps):
        stage = step % DEPTH
        phase = (step // DEPTH) & 1
        mbarrier.wait(full.index(stage), phase)
        acc = warpgroup_mma(a_tiles.index(stage), b_tiles.index(stage).permute((1, 0)), acc, is_async=True)
        acc = warpgroup_mma_wait(0, deps=(acc,))
        mbarrier.arrive(empty.index(stage), count=1)

    columns = first_column + gl.arange(0, BN, layout=gl.SliceLayout(0, layout))
    acc += gl.load(bias + columns, mask=columns < N, other=0.0)[None, :]
    staged = gl.allocate_shared_memory(gl.float16, [BM, BN], c.layout)
    staged.store(acc.to(gl.float16))
    fence_async_shared()
    async_store(c, [first_row, first_column], staged)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["N", "K"])
def gemm(a, b, c, bias, N, K, DEPTH: gl.constexpr):
    BM: gl.constexpr = c.block_type.shape[0]
    BN: gl.constexpr = c.block_type.shape[1]
    BK: gl.constexpr = a.block_type.shape[1]
    a_tiles = gl.allocate_shared_memory(gl.float16, [DEPTH, BM, BK], a.layout)
    b_tiles = gl.allocate_shared_memory(gl.float16, [DEPTH, BN, BK], b.layout)
    full = gl.allocate_shared_memory(gl.int64, [DEPTH, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [DEPTH, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(DEPTH):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=1)

    first_row = gl.program_id(1) * BM
    first_column = gl.program_id(0) * BN
    steps = gl.cdiv(K, BK)
    gl.warp_specialize(
        [
            (consume, (c, bias, a_tiles, b_tiles, full, empty, first_row, first_column, steps, N)),
            (produce, (a, b, a_tiles, b_tiles, full, empty, first_row, first_column, steps)),
        ],
        [1],
        [40],
    )


def describe(x, block):
    return TensorDescriptor.from_tensor(x, block, gl.NVMMASharedLayout.get_default_for(block, gl.float16))


def kernel(a, b, bias):
    M, K = a.shape
    N = b.shape[0]
    c = torch.empty((M, N), dtype=a.dtype, device=a.device)
    a_desc = describe(a, [BLOCK_M, BLOCK_K])
    b_desc = describe(b, [BLOCK_N, BLOCK_K])
    c_desc = describe(c, [BLOCK_M, BLOCK_N])
    grid = (triton.cdiv(N, BLOCK_N), triton.cdiv(M, BLOCK_M))
    gemm[grid](a_desc, b_desc, c_desc, bias, N, K, STAGES, num_warps=4)
    return c
