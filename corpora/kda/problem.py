"""Kimi Delta Attention: a delta rule whose state decays at its own rate in each key channel."""

import torch

from mutkern import Dim, Implementation, Precision, Problem, Range, Tensor, UnitRows


def reference(q, k, v, g, beta, initial_state):
    decay, state, outputs = g.exp(), initial_state, []
    for t in range(q.shape[1]):
        key = k[:, t, :, :, None]
        state = decay[:, t, :, :, None] * state
        update = beta[:, t, :, None] * (v[:, t] - (key * state).sum(-2))
        state = state + key * update[:, :, None, :]
        outputs.append((q[:, t, :, :, None] * state).sum(-2))
    return torch.stack(outputs, 1) * q.shape[-1] ** -0.5, state


problem = Problem(
    name="kda",
    dims={
        "B": Dim(1, 4),
        "T": Dim(1, 8192, tile=64),
        "H": Dim(1, 96),
        "K": Dim(16, 128, tile=32),
        "V": Dim(16, 128, tile=32),
    },
    inputs={
        "q": Tensor("B T H K", UnitRows()),
        "k": Tensor("B T H K", UnitRows()),
        "v": Tensor("B T H V", Range(-100, 100)),
        "g": Tensor("B T H K", Range(-5, 0)),
        "beta": Tensor("B T H", Range(0, 1)),
        "initial_state": Tensor("B H K V", Range(-100, 100)),
    },
    outputs={"o": Tensor("B T H V"), "final_state": Tensor("B H K V")},
    reference=reference,
    precision=Precision("float32", approximate=True, tf32=False),
    implementations=[
        Implementation("chunked.py", "chunked.cu", tunable={"CHUNK": (16, 24, 32, 48), "WARPS": (2, 8)}),
        Implementation("recurrent.py", tunable={"BLOCK_V": (8, 32), "num_warps": (2, 4)}),
    ],
)
