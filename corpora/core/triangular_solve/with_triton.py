import torch
import triton
import triton.language as tl

BLOCK_N = 16
BLOCK_R = 4


@triton.jit(do_not_specialize=["n", "sides"], do_not_specialize_on_alignment=["a", "b"])
def triangular_solve(a, b, x, n, sides, BN: tl.constexpr, BR: tl.constexpr):
    system = tl.program_id(0)
    columns = tl.program_id(1) * BR + tl.arange(0, BR)
    in_row = columns < sides
    a += system * n * n
    b += system * n * sides
    x += system * n * sides

    for i in range(n):
        terms = tl.zeros((BN, BR), dtype=tl.float32)
        for start in range(0, i, BN):
            above = start + tl.arange(0, BN)[:, None]
            factors = tl.load(a + i * n + above, mask=above < i, other=0.0)
            mask = (above < i) & in_row[None, :]
            terms += factors * tl.load(x + above * sides + columns[None, :], mask=mask, other=0.0)
        row = tl.load(b + i * sides + columns, mask=in_row) - tl.sum(terms, axis=0)
        tl.store(x + i * sides + columns, row, mask=in_row)
        tl.debug_barrier()  # other threads load this row in the next pass


def kernel(a, b):
    a, b = a.contiguous(), b.contiguous()
    B, N, R = b.shape
    x = torch.empty_like(b)
    grid = (B, triton.cdiv(R, BLOCK_R))
    triangular_solve[grid](a, b, x, N, R, BN=BLOCK_N, BR=BLOCK_R, num_warps=2, num_stages=1)
    return x
