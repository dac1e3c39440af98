"""The memory layouts of input tensors."""

from __future__ import annotations

import torch

LAYOUTS = ("contiguous", "reversed", "swapped", "padded", "stepped", "offset", "broadcast")
# One axis has so long a stride that its last slice starts past 2^31 elements. Only a GPU has room for it.
HUGE_STRIDE = "distant"


def lay_out(values: torch.Tensor, layout: str, axis: int, fill: int) -> torch.Tensor:
    """Returns a copy of `values` in new memory, whose gaps hold the byte `fill`.

    "broadcast" repeats the first slice along `axis` with a stride of zero, so it changes the values too.
    """
    order = list(range(values.ndim))  # axes from the slowest to the fastest
    if layout == "reversed":
        order.reverse()
    elif layout == "swapped" and values.ndim >= 2:  # such as [B, H, T, K] viewed as [B, T, H, K]
        inner = min(2, values.ndim - 1)
        order[inner - 1], order[inner] = inner, inner - 1
    elif layout == HUGE_STRIDE:
        order.insert(0, order.pop(axis))
    # Repeating along the last axis would break a constraint on rows.
    repeated = min(axis, values.ndim - 2) if layout == "broadcast" else -1

    strides, extent = [0] * values.ndim, 2 if layout == "stepped" else 1
    for dim in reversed(order):
        if layout == HUGE_STRIDE and dim == axis:
            strides[dim] = max(extent, (2**31 // max(1, values.shape[dim] - 1) // 16 + 1) * 16)
            extent += strides[dim] * (values.shape[dim] - 1)
        elif dim != repeated:
            strides[dim] = extent
            extent *= values.shape[dim] + (3 if layout == "padded" else 0)
    start = 1 if layout == "offset" else 0
    memory = torch.full(
        ((start + extent) * values.element_size(),), fill, dtype=torch.uint8, device=values.device
    )
    tensor = memory.view(values.dtype).as_strided(values.shape, strides, start)
    if repeated < 0:
        return tensor.copy_(values)
    tensor.select(repeated, 0).copy_(values.select(repeated, 0))
    return tensor
