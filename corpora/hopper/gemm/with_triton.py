import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

BLOCK_M = 64
BLOCK_N = 64
BLOCK_K = 64
GROUP_M = 2


@triton.jit(do_not_specialize=["M", "N", "K"])
def gemm(a, b, c, bias, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GROUP: tl.constexpr):
    # Neighbouring programs take a group of rows, so that they share tiles of b in the cache.
    tiles_m, tiles_n = tl.cdiv(M, BM), tl.cdiv(N, BN)
    group = tl.program_id(0) // (GROUP * tiles_n)
    within = tl.program_id(0) % (GROUP * tiles_n)
    height = tl.minimum(tiles_m - group * GROUP, GROUP)
    first_row = (group * GROUP + within % height) * BM
    first_column = (within // height) * BN

    gdc_wait()
    acc = tl.zeros((BM, BN), dtype=tl.float32)
    for step in range(tl.cdiv(K, BK)):
        a_tile = a.load([first_row, step * BK])
        b_tile = b.load([first_column, step * BK])
        acc += tl.dot(a_tile, tl.trans(b_tile))
    gdc_launch_dependents()

    columns = first_column + tl.arange(0, BN)
    acc += tl.load(bias + columns, mask=columns < N, other=0.0)[None, :]
    c.store([first_row, first_column], acc.to(tl.float16))


def kernel(a, b, bias):
    M, K = a.shape
    N = b.shape[0]
    c = torch.empty((M, N), dtype=a.dtype, device=a.device)
    a_desc = TensorDescriptor(a, [M, K], [K, 1], [BLOCK_M, BLOCK_K])
    b_desc = TensorDescriptor(b, [N, K], [K, 1], [BLOCK_N, BLOCK_K])
    c_desc = TensorDescriptor(c, [M, N], [N, 1], [BLOCK_M, BLOCK_N])
    grid = (triton.cdiv(M, BLOCK_M) * triton.cdiv(N, BLOCK_N),)
    args = (a_desc, b_desc, c_desc, bias, M, N, K)
    gemm[grid](*args, BLOCK_M, BLOCK_N, BLOCK_K, GROUP_M, num_warps=4, num_stages=3, launch_pdl=True)
    return c
