"""Gated DeltaNet over packed sequences: a delta rule with one decay for each head and token.

G value heads share each of the H query and key heads; the contest has H = 4, G = 2 and K = V = 128.
The state has its key axis last, and a scale of 0 means 1/sqrt(K). An empty sequence gets a state of
zeros, not the one that it came with.
"""

import itertools

import torch

from mutkern import Custom, Dim, Implementation, Offsets, Problem, Range, Tensor

LONGEST_KEY = 1.4


def bounded_keys(x):
    """Keys of any length up to LONGEST_KEY, which stays below sqrt(2) when rounded to bfloat16.

    The operator does not normalise keys. A token multiplies the state along its key by 1 - beta |k|^2,
    and beta can be 1. So with |k|^2 > 2 the state and its rounding errors can grow exponentially,
    and no kernel would agree with the reference on a long sequence.
    """
    length = (x * x).cumsum(-1)[..., -1:].sqrt()
    return LONGEST_KEY * x / length.clamp(min=1)


def long_tailed(centre, reach):
    """Within `reach` of `centre`, but mostly near it. Uniform gates would nearly always erase the state."""
    return Custom(lambda x: centre + x / (1 + 1 / reach - x.abs()))


def reference(q, k, v, state, A_log, a, dt_bias, b, cu_seqlens, scale):
    group = v.shape[1] // q.shape[1]
    q, k = (x[:, :, None].repeat_interleave(group, dim=1) for x in (q, k))
    decay = torch.exp(-A_log.exp() * torch.logaddexp(a + dt_bias, a.new_zeros(())))[..., None, None]
    beta = b.sigmoid()[..., None]
    output, new_state = torch.empty_like(v), torch.zeros_like(state)
    for n, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        current = state[n]
        for t in range(start, end):
            current = decay[t] * current
            update = beta[t] * (v[t] - (current * k[t]).sum(-1))
            current = current + update[..., None] * k[t]
            output[t] = (current * q[t]).sum(-1)
        if end > start:
            new_state[n] = current
    return (float(scale) or q.shape[-1] ** -0.5) * output, new_state


problem = Problem(
    name="gdn_prefill",
    dims={
        "N": Dim(1, 64),
        "H": Dim(1, 16),
        "G": Dim(1, 4),
        "T": Dim(1, 16384, tile=16),
        "K": Dim(16, 128, tile=32, multiple_of=8),
        "V": Dim(8, 128, tile=8),
    },
    inputs={
        "q": Tensor("T H K", Range(-10, 10), dtype=torch.bfloat16, contiguous=True),
        "k": Tensor("T H K", Custom(bounded_keys), dtype=torch.bfloat16, contiguous=True),
        "v": Tensor("T H*G V", Range(-100, 100), dtype=torch.bfloat16),
        "state": Tensor("N H*G V K", Range(-100, 100), contiguous=True),
        "A_log": Tensor("H*G", long_tailed(-1, 5)),
        "a": Tensor("T H*G", long_tailed(0, 100), dtype=torch.bfloat16),
        "dt_bias": Tensor("H*G", long_tailed(-3, 8)),
        "b": Tensor("T H*G", Range(-10, 10), dtype=torch.bfloat16),
        "cu_seqlens": Tensor("N+1", Offsets("T"), dtype=torch.int64),
        "scale": Tensor("", Range(0, 1)),
    },
    outputs={"output": Tensor("T H*G V", dtype=torch.bfloat16), "new_state": Tensor("N H*G V K")},
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"CHUNK": (8, 32), "ROWS": (4, 16)}),
    ],
    max_work=5 * 2**16,
)
