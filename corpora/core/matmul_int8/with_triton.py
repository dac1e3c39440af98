import torch
import triton
import triton.language as tl

BLOCK_M = 32
BLOCK_N = 16
BLOCK_K = 64


# K stays specialised: knowing that 16 divides it lets the compiler use wide loads.
@triton.jit(do_not_specialize=["M", "N"])
def matmul_int8(
    a, b, row_scale, column_scale, bias, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    rows = tl.program_id(1) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(0) * BN + tl.arange(0, BN)[None, :]

    acc = tl.zeros((BM, BN), dtype=tl.int32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        a_tile = tl.load(a + rows * K + k[None, :], mask=(rows < M) & (k[None, :] < K), other=0)
        b_tile = tl.load(b + columns * K + k[:, None], mask=(columns < N) & (k[:, None] < K), other=0)
        acc += tl.dot(a_tile, b_tile, out_dtype=tl.int32)

    result = acc.to(tl.float32) * tl.load(row_scale + rows, mask=rows < M)
    result *= tl.load(column_scale + columns, mask=columns < N)
    result += tl.load(bias + columns, mask=columns < N)
    tl.store(c + rows * N + columns, result.to(tl.bfloat16), mask=(rows < M) & (columns < N))


def kernel(a, b, row_scale, column_scale, bias):
    M, K = a.shape
    N = b.shape[0]
    c = torch.empty((M, N), dtype=torch.bfloat16, device=a.device)
    grid = (triton.cdiv(N, BLOCK_N), triton.cdiv(M, BLOCK_M))
    args = (a, b, row_scale, column_scale, bias, c, M, N, K)
    matmul_int8[grid](*args, BM=BLOCK_M, BN=BLOCK_N, BK=BLOCK_K, num_warps=2, num_stages=1)
    return c
