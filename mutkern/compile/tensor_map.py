"""The description of a tensor that Hopper's copy engine (TMA) takes, before it is encoded for an address."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class TensorMap:
    """An argument of `launch` for a `CUtensorMap` parameter.

    `box` is the shape of one copy, and `swizzle` the width of its pattern in bytes: 0, 32, 64 or 128. `shape`
    and `strides` are by default the tensor's. All are in elements and in torch's order, so the innermost axis
    comes last. Elements outside `shape` are read as zero, or with `nan_fill` as NaN.
    """

    tensor: torch.Tensor
    box: Sequence[int]
    _: KW_ONLY
    swizzle: int = 0
    shape: Sequence[int] | None = None
    strides: Sequence[int] | None = None
    nan_fill: bool = False
    rounds_to_tf32: bool = False
