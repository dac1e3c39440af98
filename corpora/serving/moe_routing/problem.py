"""Sorts the routes of a mixture of experts by expert, and adds up each expert's weights.

Each of T tokens has K routes, and an expert of -1 drops one. Expert e keeps its first capacity[e] routes,
which are order[starts[e]:starts[e + 1]]. The rest of `order` is -1. An expert may get no route, and its
mean weight is then NaN.
"""

import math

import torch

from mutkern import Dim, Implementation, Integers, Problem, Range, Tensor


def reference(experts, weights, capacity, reduction="mean"):
    experts, weights = experts.flatten().long(), weights.flatten()
    routes = [(experts == e).nonzero()[:most, 0] for e, most in enumerate(capacity.tolist())]
    starts = torch.tensor([0, *map(len, routes)]).cumsum(0)
    order = torch.cat([*routes, torch.full((len(experts) - int(starts[-1]),), -1)])
    load = torch.stack([weights[own].sum() for own in routes])
    return starts, order, load / starts.diff() if reduction == "mean" else load


problem = Problem(
    name="moe_routing",
    dims={"T": Dim(0, 4096, tile=16), "K": Dim(1, 8), "E": Dim(1, 64, tile=4)},
    where=lambda K, E: K <= E,
    inputs={
        "experts": Tensor(
            "T K", Integers(0, "E-1", padding=-1, distinct=True), dtypes=(torch.int32, torch.int64)
        ),
        "weights": Tensor("T K", Range(0, 1)),
        "capacity": Tensor("E", Integers(0, "T"), dtype=torch.int32, contiguous=True),
    },
    arguments={"reduction": ("mean", "sum")},
    outputs={
        "starts": Tensor("E+1", dtype=torch.int32),
        "order": Tensor("T*K", dtype=torch.int32),
        "load": Tensor("E", non_finite=(math.nan,)),
    },
    reference=reference,
    implementations=[
        Implementation("with_cuda.py", "kernels.cu"),
        Implementation("with_triton.py", tunable={"BLOCK": (16, 64), "num_warps": (2,)}),
    ],
    max_work=2**12,
)
