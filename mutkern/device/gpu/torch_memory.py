"""What torch's allocator holds on the GPU."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch


def is_capturing() -> bool:
    """Whether torch's current stream is being captured into a graph. It does not make torch start CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


def _segments() -> list[dict[str, Any]]:
    is_native = torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native"  # type: ignore[no-untyped-call]
    return list(torch.cuda.memory_snapshot()) if is_native else []  # type: ignore[no-untyped-call]


def segments() -> list[range]:
    """The addresses that are mapped, whether a tensor has them or not."""
    return [range(segment["address"], segment["address"] + segment["total_size"]) for segment in _segments()]


def blocks() -> list[range]:
    """The addresses of each tensor's storage."""
    used = (b for segment in _segments() for b in segment["blocks"] if b["state"] == "active_allocated")
    return [range(block["address"], block["address"] + block["requested_size"]) for block in used]


def block_at(blocks: Iterable[range], address: int) -> range | None:
    """One may end where the next begins."""
    return max((b for b in blocks if b.start <= address <= b.stop), key=lambda b: b.start, default=None)


def as_bytes(block: range) -> torch.Tensor:
    interface = {"shape": (len(block),), "typestr": "|u1", "data": (block.start, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
