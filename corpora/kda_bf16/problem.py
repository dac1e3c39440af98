"""Kimi Delta Attention as it is deployed: bfloat16, packed sequences, and the activations in the kernel.

q and k are L2-normalised, beta is a logit, and the log decay is -5 sigmoid(exp(A_log) (g + dt_bias)).
The state has its value axis first. An empty sequence keeps the state that it came with.
"""

import itertools

import torch

from mutkern import Dim, Implementation, Offsets, Precision, Problem, Range, Tensor

LOWER_BOUND = -5.0
EPS = 1e-6


def reference(q, k, v, g, beta, A_log, dt_bias, scale, initial_state, cu_seqlens):
    q, k = ((x / (x.square().sum(-1, keepdim=True) + EPS).sqrt())[0, :, :, None] for x in (q, k))
    gate = A_log.exp()[:, None] * (g[0] + dt_bias.view(g.shape[2:]))
    decay = torch.exp(LOWER_BOUND * gate.sigmoid())[:, :, None]
    v, beta = v[0], beta[0, :, :, None].sigmoid()
    output, final_state = torch.empty_like(v), torch.empty_like(initial_state)
    for n, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        state = initial_state[n]
        for t in range(start, end):
            state = decay[t] * state
            update = beta[t] * (v[t] - (state * k[t]).sum(-1))
            state = state + update[..., None] * k[t]
            output[t] = (state * q[t]).sum(-1)
        final_state[n] = state
    return scale * output[None], final_state


problem = Problem(
    name="kda_bf16",
    dims={
        "N": Dim(1, 64),
        "H": Dim(1, 96),
        "T": Dim(1, 8192, tile=16),
        "K": Dim(16, 128, tile=16),
        "V": Dim(16, 128, tile=16),
    },
    inputs={
        "q": Tensor("1 T H K", Range(-16, 16), dtype=torch.bfloat16),
        "k": Tensor("1 T H K", Range(-16, 16), dtype=torch.bfloat16),
        "v": Tensor("1 T H V", Range(-100, 100), dtype=torch.bfloat16),
        "g": Tensor("1 T H K", Range(-10, 10), dtype=torch.bfloat16),
        "beta": Tensor("1 T H", Range(-10, 10), dtype=torch.bfloat16),
        "A_log": Tensor("H", Range(-4, 4)),
        "dt_bias": Tensor("H*K", Range(-16, 6)),
        "scale": Tensor("", Range(0.01, 1)),
        "initial_state": Tensor("N H V K", Range(-100, 100)),
        "cu_seqlens": Tensor("N+1", Offsets("T"), dtype=torch.int64),
    },
    outputs={"output": Tensor("1 T H V", dtype=torch.bfloat16), "final_state": Tensor("N H V K")},
    reference=reference,
    precision=Precision("bfloat16"),
    implementations=[
        Implementation("with_triton.py", tunable={"CHUNK": (32,), "BLOCK_K": (32,), "BLOCK_V": (32,)}),
    ],
    max_work=2**17,
)
