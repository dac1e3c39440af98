import torch
import triton
import triton.language as tl

BLOCK = 32


@triton.jit(do_not_specialize=["routes"], do_not_specialize_on_alignment=["experts"])
def count_routes(experts, capacity, counts, routes, BLOCK: tl.constexpr):
    expert = tl.program_id(0)
    count = 0
    for start in range(0, routes, BLOCK):
        route = start + tl.arange(0, BLOCK)
        is_own = tl.load(experts + route, mask=route < routes, other=-1) == expert
        count += tl.sum(is_own.to(tl.int32), axis=0)
    tl.store(counts + expert, tl.minimum(count, tl.load(capacity + expert)))


@triton.jit(do_not_specialize=["routes"], do_not_specialize_on_alignment=["experts", "weights"])
def place_routes(experts, weights, counts, starts, order, load, routes, mean, BLOCK: tl.constexpr):
    expert = tl.program_id(0)
    count = tl.load(counts + expert)
    first = 0
    for earlier in range(0, expert):
        first += tl.load(counts + earlier)

    seen = 0
    total = 0.0
    for start in range(0, routes, BLOCK):
        route = start + tl.arange(0, BLOCK)
        is_own = tl.load(experts + route, mask=route < routes, other=-1) == expert
        rank = seen + tl.cumsum(is_own.to(tl.int32), axis=0) - 1
        kept = is_own & (rank < count)
        tl.store(order + first + rank, route, mask=kept)
        total += tl.sum(tl.load(weights + route, mask=kept, other=0.0), axis=0)
        seen += tl.sum(is_own.to(tl.int32), axis=0)
    tl.store(starts + expert + 1, first + count)
    tl.store(load + expert, tl.where(mean, total / count, total))


def kernel(experts, weights, capacity, *, reduction="mean"):
    routes, E = experts.numel(), len(capacity)
    experts, weights = experts.contiguous(), weights.contiguous()
    counts = torch.empty_like(capacity)
    starts = torch.zeros(E + 1, dtype=torch.int32, device=experts.device)
    order = torch.full((routes,), -1, dtype=torch.int32, device=experts.device)
    load = torch.empty(E, device=experts.device)
    count_routes[(E,)](experts, capacity, counts, routes, BLOCK=BLOCK, num_warps=1)
    args = (experts, weights, counts, starts, order, load, routes, reduction == "mean")
    place_routes[(E,)](*args, BLOCK=BLOCK, num_warps=1)
    return starts, order, load
