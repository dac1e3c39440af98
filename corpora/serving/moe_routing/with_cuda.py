import torch

from mutkern import launch


def kernel(experts, weights, capacity, *, reduction="mean"):
    routes, E = experts.numel(), len(capacity)
    experts, weights = experts.to(torch.int32).contiguous(), weights.contiguous()
    counts = torch.empty_like(capacity)
    starts = torch.zeros(E + 1, dtype=torch.int32, device=experts.device)
    order = torch.full((routes,), -1, dtype=torch.int32, device=experts.device)
    load = torch.empty(E, device=experts.device)
    launch("kernels.cu", "count_routes", E, 32, experts, capacity, counts, routes)
    mean = reduction == "mean"
    launch("kernels.cu", "place_routes", E, 32, experts, weights, counts, starts, order, load, routes, mean)
    return starts, order, load
