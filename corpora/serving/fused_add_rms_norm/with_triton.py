import triton
import triton.language as tl

BLOCK = 128


@triton.jit(do_not_specialize=["n"])
def fused_add_rms_norm(x, residual, weight, n, eps, offset, BLOCK: tl.constexpr):
    base = tl.program_id(0) * n

    squares = 0.0
    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        mask = columns < n
        hidden = tl.load(x + base + columns, mask=mask, other=0.0).to(tl.float32)
        if residual is not None:
            hidden += tl.load(residual + base + columns, mask=mask, other=0.0)
        squares += tl.sum(hidden * hidden, axis=0)
    scale = tl.rsqrt(squares / n + eps)

    # Nothing is stored before this pass, which needs the old values again.
    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        mask = columns < n
        hidden = tl.load(x + base + columns, mask=mask).to(tl.float32)
        if residual is not None:
            hidden += tl.load(residual + base + columns, mask=mask)
            tl.store(residual + base + columns, hidden, mask=mask)
        gain = tl.load(weight + columns, mask=mask).to(tl.float32) + offset
        tl.store(x + base + columns, hidden * scale * gain, mask=mask)


def kernel(x, residual, weight, eps=1e-6, *, unit_offset=False):
    M, N = x.shape
    fused_add_rms_norm[(M,)](x, residual, weight, N, eps, float(unit_offset), BLOCK=BLOCK, num_warps=1)
    return x, residual
