import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

BLOCK = 256
BETA1 = 0.9
BETA2 = 0.999
EPS = 1e-8
WEIGHT_DECAY = 0.1


@triton.jit(
    do_not_specialize=["n"], do_not_specialize_on_alignment=["param_ptr", "grad_ptr", "m_ptr", "v_ptr"]
)
def adamw(
    param_ptr,
    grad_ptr,
    m_ptr,
    v_ptr,
    lr_ptr,
    step_ptr,
    new_param_ptr,
    new_m_ptr,
    new_v_ptr,
    n,
    rate1,
    rate2,
    eps,
    weight_decay,
    BLOCK: tl.constexpr,
):
    cells = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = cells < n
    param = tl.load(param_ptr + cells, mask=mask)
    grad = tl.load(grad_ptr + cells, mask=mask)
    m = tl.load(m_ptr + cells, mask=mask)
    v = tl.load(v_ptr + cells, mask=mask)
    lr = tl.load(lr_ptr)
    step = tl.load(step_ptr)

    # 1 - beta^step, without the cancellation of the first steps.
    correction1 = -libdevice.expm1(step * libdevice.log1p(-rate1))
    correction2 = -libdevice.expm1(step * libdevice.log1p(-rate2))
    m += rate1 * (grad - m)
    v += rate2 * (grad * grad - v)
    update = m / correction1 / (tl.sqrt(v / correction2) + eps)
    tl.store(new_param_ptr + cells, param - lr * (update + weight_decay * param), mask=mask)
    tl.store(new_m_ptr + cells, m, mask=mask)
    tl.store(new_v_ptr + cells, v, mask=mask)


def kernel(param, grad, m, v, lr, step):
    param, grad, m, v = param.contiguous(), grad.contiguous(), m.contiguous(), v.contiguous()
    new_param, new_m, new_v = torch.empty_like(param), torch.empty_like(m), torch.empty_like(v)
    n = len(param)
    tensors = (param, grad, m, v, lr, step, new_param, new_m, new_v)
    # Each rate, 1 - beta, is formed here: in fp32 it would lose most digits.
    scalars = (1 - BETA1, 1 - BETA2, EPS, WEIGHT_DECAY)
    adamw[(triton.cdiv(n, BLOCK),)](*tensors, n, *scalars, BLOCK=BLOCK, num_warps=2)
    return new_param, new_m, new_v
