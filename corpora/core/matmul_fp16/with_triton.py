import torch
import triton
import triton.language as tl

BLOCK_M = 32
BLOCK_N = 32
BLOCK_K = 32


# N and K stay specialised: knowing that 16 divides them lets the compiler pipeline the loads.
@triton.jit(do_not_specialize=["M"])
def matmul_fp16(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(1) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(0) * BN + tl.arange(0, BN)[None, :]
    k = tl.arange(0, BK)
    a_pointers = a + rows * K + k[None, :]
    b_pointers = b + k[:, None] * N + columns

    acc = tl.zeros((BM, BN), dtype=tl.float32)
    for step in range(tl.cdiv(K, BK)):
        remaining = K - step * BK
        a_tile = tl.load(a_pointers, mask=(rows < M) & (k[None, :] < remaining), other=0.0)
        b_tile = tl.load(b_pointers, mask=(k[:, None] < remaining) & (columns < N), other=0.0)
        acc += tl.dot(a_tile, b_tile)
        a_pointers += BK
        b_pointers += BK * N
    tl.store(c + rows * N + columns, acc.to(tl.float16), mask=(rows < M) & (columns < N))


def kernel(a, b):
    M, K = a.shape
    N = b.shape[1]
    c = torch.empty((M, N), dtype=a.dtype, device=a.device)
    grid = (triton.cdiv(N, BLOCK_N), triton.cdiv(M, BLOCK_M))
    matmul_fp16[grid](a, b, c, M, N, K, BM=BLOCK_M, BN=BLOCK_N, BK=BLOCK_K, num_warps=4, num_stages=3)
    return c
