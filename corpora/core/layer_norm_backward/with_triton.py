import torch
import triton
import triton.language as tl

ROWS = 4
BLOCK = 64
EPS = 1e-5


@triton.jit(do_not_specialize=["m", "n"], do_not_specialize_on_alignment=["dy_ptr", "x_ptr", "weight_ptr"])
def layer_norm_backward(
    dy_ptr,
    x_ptr,
    weight_ptr,
    dx_ptr,
    dweight_ptr,
    dbias_ptr,
    m,
    n,
    eps,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]

    sums = tl.zeros([ROWS, BLOCK], dtype=tl.float32)
    grads = tl.zeros([ROWS, BLOCK], dtype=tl.float32)
    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        cells = rows * n + columns[None, :]
        mask = (rows < m) & (columns[None, :] < n)
        weight = tl.load(weight_ptr + columns, mask=columns < n, other=0.0)
        sums += tl.load(x_ptr + cells, mask=mask, other=0.0)
        grads += tl.load(dy_ptr + cells, mask=mask, other=0.0) * weight[None, :]
    mean = tl.sum(sums, axis=1)[:, None] / n
    mean_grad = tl.sum(grads, axis=1)[:, None] / n

    # The gradient is centred too, or its mean would magnify the rounding of x's mean.
    squares = tl.zeros([ROWS, BLOCK], dtype=tl.float32)
    products = tl.zeros([ROWS, BLOCK], dtype=tl.float32)
    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        cells = rows * n + columns[None, :]
        mask = (rows < m) & (columns[None, :] < n)
        centred = tl.where(mask, tl.load(x_ptr + cells, mask=mask) - mean, 0.0)
        weight = tl.load(weight_ptr + columns, mask=columns < n, other=0.0)
        grad = tl.load(dy_ptr + cells, mask=mask, other=0.0) * weight[None, :]
        squares += centred * centred
        products += (grad - mean_grad) * centred
    rstd = tl.rsqrt(tl.sum(squares, axis=1)[:, None] / n + eps)
    projection = tl.sum(products, axis=1)[:, None] * rstd / n

    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        cells = rows * n + columns[None, :]
        in_row = columns < n
        mask = (rows < m) & in_row[None, :]
        dy = tl.load(dy_ptr + cells, mask=mask, other=0.0)
        normed = (tl.load(x_ptr + cells, mask=mask, other=0.0) - mean) * rstd
        grad = dy * tl.load(weight_ptr + columns, mask=in_row)[None, :]
        tl.store(dx_ptr + cells, rstd * (grad - mean_grad - normed * projection), mask=mask)
        tl.atomic_add(dweight_ptr + columns, tl.sum(dy * normed, axis=0), mask=in_row, sem="relaxed")
        tl.atomic_add(dbias_ptr + columns, tl.sum(dy, axis=0), mask=in_row, sem="relaxed")


def kernel(dy, x, weight):
    dy, x, weight = dy.contiguous(), x.contiguous(), weight.contiguous()
    M, N = x.shape
    dx = torch.empty_like(x)
    dweight = torch.zeros(N, dtype=x.dtype, device=x.device)
    dbias = torch.zeros(N, dtype=x.dtype, device=x.device)
    tensors = (dy, x, weight, dx, dweight, dbias)
    layer_norm_backward[(triton.cdiv(M, ROWS),)](*tensors, M, N, EPS, ROWS=ROWS, BLOCK=BLOCK, num_warps=2)
    return dx, dweight, dbias
