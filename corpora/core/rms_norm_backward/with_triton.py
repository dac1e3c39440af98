import torch
import triton
import triton.language as tl

ROWS = 4
BLOCK = 64
PARTS = 2
EPS = 1e-6


@triton.jit(do_not_specialize=["m", "n"], do_not_specialize_on_alignment=["dy_ptr", "x_ptr", "weight_ptr"])
def rms_norm_backward(
    dy_ptr, x_ptr, weight_ptr, dx_ptr, partial_ptr, m, n, eps, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    part = tl.program_id(0)
    rows = part * ROWS + tl.arange(0, ROWS)[:, None]

    squares = tl.zeros([ROWS, BLOCK], dtype=tl.float32)
    products = tl.zeros([ROWS, BLOCK], dtype=tl.float32)
    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        cells = rows * n + columns[None, :]
        mask = (rows < m) & (columns[None, :] < n)
        x = tl.load(x_ptr + cells, mask=mask, other=0.0).to(tl.float32)
        dy = tl.load(dy_ptr + cells, mask=mask, other=0.0).to(tl.float32)
        weight = tl.load(weight_ptr + columns, mask=columns < n, other=0.0)
        squares += x * x
        products += dy * weight[None, :] * x
    rstd = tl.rsqrt(tl.sum(squares, axis=1)[:, None] / n + eps)
    projection = tl.sum(products, axis=1)[:, None] * rstd / n

    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        cells = rows * n + columns[None, :]
        mask = (rows < m) & (columns[None, :] < n)
        normed = tl.load(x_ptr + cells, mask=mask, other=0.0) * rstd
        dy = tl.load(dy_ptr + cells, mask=mask, other=0.0).to(tl.float32)
        weight = tl.load(weight_ptr + columns, mask=columns < n)
        dx = rstd * (dy * weight[None, :] - normed * projection)
        tl.store(dx_ptr + cells, dx.to(tl.bfloat16), mask=mask)
        tl.store(partial_ptr + part * n + columns, tl.sum(dy * normed, axis=0), mask=columns < n)


@triton.jit(do_not_specialize=["parts", "n"])
def sum_partials(partial_ptr, dweight_ptr, parts, n, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros([PARTS, BLOCK], dtype=tl.float32)
    for start in range(0, parts, PARTS):
        rows = start + tl.arange(0, PARTS)[:, None]
        mask = (rows < parts) & (columns[None, :] < n)
        sums += tl.load(partial_ptr + rows * n + columns[None, :], mask=mask, other=0.0)
    tl.store(dweight_ptr + columns, tl.sum(sums, axis=0), mask=columns < n)


def kernel(dy, x, weight):
    dy, x, weight = dy.contiguous(), x.contiguous(), weight.contiguous()
    M, N = x.shape
    parts = triton.cdiv(M, ROWS)
    dx = torch.empty_like(x)
    partial = torch.empty((parts, N), dtype=torch.float32, device=x.device)
    dweight = torch.empty(N, dtype=torch.float32, device=x.device)
    rms_norm_backward[(parts,)](dy, x, weight, dx, partial, M, N, EPS, ROWS=ROWS, BLOCK=BLOCK, num_warps=2)
    sum_partials[(triton.cdiv(N, BLOCK),)](partial, dweight, parts, N, PARTS=PARTS, BLOCK=BLOCK, num_warps=2)
    return dx, dweight
