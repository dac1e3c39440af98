import torch
import triton
import triton.language as tl

BLOCK_M = 32
BLOCK_N = 32
BLOCK_K = 16
GROUP_M = 2


@triton.jit(
    do_not_specialize=[
        "M",
        "N",
        "K",
        "stride_am",
        "stride_ak",
        "stride_bk",
        "stride_bn",
        "stride_cm",
        "stride_cn",
    ],
    do_not_specialize_on_alignment=["a", "b", "c", "alpha", "beta"],
)
def matmul(
    a,
    b,
    c,
    alpha,
    beta,
    out,
    M,
    N,
    K,
    stride_am,
    stride_ak,
    stride_bk,
    stride_bn,
    stride_cm,
    stride_cn,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    GROUP: tl.constexpr,
):
    # Consecutive programs go down GROUP rows of tiles before moving right, to reuse B from the cache.
    pid = tl.program_id(0)
    per_group = GROUP * tl.cdiv(N, BN)
    first_tile = pid // per_group * GROUP
    height = tl.minimum(tl.cdiv(M, BM) - first_tile, GROUP)
    tile_m = first_tile + pid % per_group % height
    tile_n = pid % per_group // height
    rows = tile_m.to(tl.int64) * BM + tl.arange(0, BM)[:, None]
    columns = tile_n.to(tl.int64) * BN + tl.arange(0, BN)[None, :]

    acc = tl.zeros((BM, BN), dtype=tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK).to(tl.int64)
        in_a = (rows < M) & (k[None, :] < K)
        in_b = (k[:, None] < K) & (columns < N)
        a_tile = tl.load(a + rows * stride_am + k[None, :] * stride_ak, mask=in_a, other=0.0)
        b_tile = tl.load(b + k[:, None] * stride_bk + columns * stride_bn, mask=in_b, other=0.0)
        acc = tl.dot(a_tile, b_tile, acc, input_precision="ieee")

    inside = (rows < M) & (columns < N)
    addend = tl.load(c + rows * stride_cm + columns * stride_cn, mask=inside)
    tl.store(out + rows * N + columns, tl.load(alpha) * acc + tl.load(beta) * addend, mask=inside)


def kernel(a, b, c, alpha, beta):
    M, K = a.shape
    N = b.shape[1]
    out = torch.empty((M, N), dtype=a.dtype, device=a.device)
    grid = (triton.cdiv(M, BLOCK_M) * triton.cdiv(N, BLOCK_N),)
    args = (a, b, c, alpha, beta, out, M, N, K, *a.stride(), *b.stride(), *c.stride())
    matmul[grid](*args, BM=BLOCK_M, BN=BLOCK_N, BK=BLOCK_K, GROUP=GROUP_M, num_warps=4, num_stages=1)
    return out
