"""One step of AdamW, counted from 1: the new parameter and its new first and second moments."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor

BETA1 = 0.9
BETA2 = 0.999
EPS = 1e-8
WEIGHT_DECAY = 0.1


def reference(param, grad, m, v, lr, step):
    m = BETA1 * m + (1 - BETA1) * grad
    v = BETA2 * v + (1 - BETA2) * grad * grad
    m_hat = m / (1 - BETA1 ** step.double())
    v_hat = v / (1 - BETA2 ** step.double())
    return param * (1 - lr * WEIGHT_DECAY) - lr * m_hat / (v_hat.sqrt() + EPS), m, v


problem = Problem(
    name="adamw",
    dims={"N": Dim(1, 2**24, tile=256)},
    inputs={
        "param": Tensor("N", Range(-10, 10)),
        "grad": Tensor("N", Range(-10, 10)),
        "m": Tensor("N", Range(-10, 10)),
        "v": Tensor("N", Range(0, 100)),
        "lr": Tensor("", Range(0, 0.1), contiguous=True),
        "step": Tensor("", Range(1, 10000), dtype=torch.int32, contiguous=True),
    },
    outputs={"new_param": Tensor("N"), "new_m": Tensor("N"), "new_v": Tensor("N")},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"THREADS": (32, 128), "CHUNK": (96, 1024)}),
        Implementation("with_triton.py", tunable={"BLOCK": (128, 512), "num_warps": (4,)}),
    ],
    max_work=2**14,
)
