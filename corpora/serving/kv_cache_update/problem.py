"""Writes each new token's key and value into its slot of a paged cache. A slot of -1 marks padding."""

import torch

from mutkern import Dim, Implementation, Integers, Problem, Range, Tensor

VALUES = Range(-100, 100)


def reference(k, v, k_cache, v_cache, slots, k_scale=None):
    live = slots >= 0
    pages, places = slots[live].long() // 8, slots[live].long() % 8
    k_cache, v_cache = k_cache.clone(), v_cache.clone()
    k_cache[pages, :, places] = k[live] if k_scale is None else k[live] * k_scale[:, None]
    v_cache[pages, :, places] = v[live]
    return k_cache, v_cache


problem = Problem(
    name="kv_cache_update",
    dims={
        "T": Dim(0, 4096, tile=4),  # no kernel tiles the tokens or pages, but there should be several
        "P": Dim(1, 1024, tile=2),
        "H": Dim(1, 32),
        "D": Dim(1, 256, tile=32),
    },
    where=lambda T, P: T <= 8 * P,
    inputs={
        "k": Tensor("T H D", VALUES, dtypes=(torch.float16, torch.bfloat16)),
        "v": Tensor("T H D", VALUES, dtype_of="k"),
        "k_cache": Tensor("P H 8 D", VALUES, dtype_of="k", contiguous=True),
        "v_cache": Tensor("P H 8 D", VALUES, dtype_of="k", contiguous=True),
        "slots": Tensor(
            "T",
            Integers(0, "8*P-1", padding=-1, distinct=True),
            dtypes=(torch.int64, torch.int32),
            contiguous=True,
        ),
        "k_scale": Tensor("H", Range(0.125, 1), optional=True, contiguous=True),
    },
    outputs={
        "k_cache": Tensor("P H 8 D", updates="k_cache"),
        "v_cache": Tensor("P H 8 D", updates="v_cache"),
    },
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu", tunable={"THREADS": (64, 128)}),
        Implementation("with_triton.py", tunable={"BLOCK": (16, 64)}),
    ],
    max_work=2**13,
    max_calls=4,
)
