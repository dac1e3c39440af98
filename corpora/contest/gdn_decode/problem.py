"""One decoding step of Gated DeltaNet: a delta rule with one decay for each head.

G value heads share each of the H query and key heads; the contest has H = 4, G = 2 and K = V = 128.
The state has its key axis last, q and k are not normalised, and a scale of 0 means 1/sqrt(K).
"""

import torch

from mutkern import Custom, Dim, Implementation, Problem, Range, Tensor


def long_tailed(centre, reach):
    """Within `reach` of `centre`, but mostly near it. Uniform gates would nearly always erase the state."""
    return Custom(lambda x: centre + x / (1 + 1 / reach - x.abs()))


def reference(q, k, v, state, A_log, a, dt_bias, b, scale):
    group = v.shape[2] // q.shape[2]
    q, k = (x[:, 0, :, None].repeat_interleave(group, dim=1) for x in (q, k))
    decay = torch.exp(-A_log.exp() * torch.logaddexp(a[:, 0] + dt_bias, a.new_zeros(())))
    state = decay[..., None, None] * state
    update = b[:, 0, :, None].sigmoid() * (v[:, 0] - (state * k).sum(-1))
    state = state + update[..., None] * k
    return (float(scale) or q.shape[-1] ** -0.5) * (state * q).sum(-1)[:, None], state


problem = Problem(
    name="gdn_decode",
    dims={
        "B": Dim(1, 64),
        "H": Dim(1, 16),
        "G": Dim(1, 4),
        "K": Dim(4, 256, tile=32, multiple_of=4),
        "V": Dim(1, 256, tile=16),
    },
    inputs={
        "q": Tensor("B 1 H K", Range(-10, 10), dtype=torch.bfloat16),
        "k": Tensor("B 1 H K", Range(-10, 10), dtype=torch.bfloat16),
        "v": Tensor("B 1 H*G V", Range(-100, 100), dtype=torch.bfloat16),
        "state": Tensor("B H*G V K", Range(-100, 100), contiguous=True),
        "A_log": Tensor("H*G", long_tailed(-1, 5)),
        "a": Tensor("B 1 H*G", long_tailed(0, 100), dtype=torch.bfloat16),
        "dt_bias": Tensor("H*G", long_tailed(-3, 8)),
        "b": Tensor("B 1 H*G", Range(-10, 10), dtype=torch.bfloat16),
        "scale": Tensor("", Range(0, 1)),
    },
    outputs={"output": Tensor("B 1 H*G V", dtype=torch.bfloat16), "new_state": Tensor("B H*G V K")},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"THREADS": (64, 256), "ROW_LANES": (4, 16)}),
        Implementation("with_triton.py", tunable={"BLOCK_V": (8,), "BLOCK_K": (16, 64), "num_warps": (4,)}),
    ],
    max_work=2**15,
)
