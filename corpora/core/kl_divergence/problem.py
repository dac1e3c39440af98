"""The distillation loss T^2 KL(teacher || student) of each row at temperature T, and its student gradient."""

import torch

from mutkern import Dim, Implementation, Problem, Range, Tensor


def reference(student, teacher, temperature):
    log_q = torch.log_softmax(student / temperature, dim=-1)
    log_p = torch.log_softmax(teacher / temperature, dim=-1)
    difference = log_q.exp() - log_p.exp()
    loss = temperature**2 * (log_p.exp() * (log_p - log_q)).sum(dim=-1)
    # Where the distributions all but agree in every row, both answers are nothing but cancellation.
    if difference.abs().sum(dim=-1).max() < 0.05:
        loss = torch.full_like(loss, torch.nan)
    return loss, temperature * difference


problem = Problem(
    name="kl_divergence",
    dims={"M": Dim(1, 4096), "V": Dim(2, 2**18, tile=128)},
    inputs={
        "student": Tensor("M V", Range(-100, 100), dtype=torch.bfloat16),
        "teacher": Tensor("M V", Range(-100, 100), dtype=torch.bfloat16),
        "temperature": Tensor("", Range(0.5, 4)),
    },
    outputs={"loss": Tensor("M"), "dstudent": Tensor("M V")},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"THREADS": (32, 64, 256)}),
        Implementation("with_triton.py", tunable={"BLOCK": (64, 256), "num_warps": (1,)}),
    ],
    max_work=2**13,
)
