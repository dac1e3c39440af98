import torch
import triton
import triton.language as tl

BLOCK = 256


@triton.jit(do_not_specialize=["n"])
def swiglu_backward(dy_ptr, gate_ptr, up_ptr, dgate_ptr, dup_ptr, n, BLOCK: tl.constexpr):
    cells = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = cells < n
    dy = tl.load(dy_ptr + cells, mask=mask).to(tl.float32)
    gate = tl.load(gate_ptr + cells, mask=mask).to(tl.float32)
    up = tl.load(up_ptr + cells, mask=mask)

    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    slope = sigmoid + silu * (1.0 - sigmoid)
    tl.store(dgate_ptr + cells, dy * up * slope, mask=mask)
    tl.store(dup_ptr + cells, dy * silu, mask=mask)


def kernel(dy, gate, up):
    dgate, dup = torch.empty_like(gate), torch.empty_like(up)
    n = dy.numel()
    swiglu_backward[(triton.cdiv(n, BLOCK),)](dy, gate, up, dgate, dup, n, BLOCK=BLOCK, num_warps=2)
    return dgate, dup
