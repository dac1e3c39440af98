"""GPU memory for one buffer, with nothing else mapped near it."""

from __future__ import annotations

import numpy as np
import torch
from cuda.bindings import driver as cu

from mutkern.device.base import GUARD_BYTES, guard_before
from mutkern.device.gpu.driver import checked

# An int32 index into 8-byte elements reaches 16 GiB either way.
_MOAT_BYTES = 32 * 2**30
_MAX_BUFFER_BYTES = 192 * 2**30


class Slot:
    """In an allocator's pool, what a wild access hits depends on what ran before. Here it always faults."""

    def __init__(self) -> None:
        self._properties = cu.CUmemAllocationProp()
        self._properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._properties.location.id = 0
        smallest = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._granule = checked(cu.cuMemGetAllocationGranularity(self._properties, smallest))
        reserved = checked(cu.cuMemAddressReserve(_MAX_BUFFER_BYTES + 2 * _MOAT_BYTES, 0, 0, 0))
        self._start = int(reserved) + _MOAT_BYTES
        self._size = 0

    def hold(self, buffer: torch.Tensor) -> int:
        """Makes room for a copy, and returns its address."""
        needed = guard_before(buffer) + buffer.numel() + GUARD_BYTES
        self._map(-(-needed // self._granule) * self._granule)
        return self._start + guard_before(buffer)

    def upload(self, buffer: torch.Tensor) -> None:
        if buffer.numel():
            checked(
                cu.cuMemcpyAsync(self._start + guard_before(buffer), buffer.data_ptr(), buffer.numel(), 0)
            )

    def download(self, buffer: torch.Tensor) -> None:
        if buffer.numel():
            checked(cu.cuMemcpy(buffer.data_ptr(), self._start + guard_before(buffer), buffer.numel()))

    def fill_guards(self, buffer: torch.Tensor, fill: int) -> None:
        for address, size in self._guards(buffer):
            checked(cu.cuMemsetD8Async(address, fill, size, 0))

    def guards_changed(self, buffer: torch.Tensor, fill: int) -> bool:
        for address, size in self._guards(buffer):
            guard = np.empty(size, np.uint8)
            checked(cu.cuMemcpyDtoH(guard.ctypes.data, address, size))
            if guard.min() != fill or guard.max() != fill:
                return True
        return False

    def _guards(self, buffer: torch.Tensor) -> list[tuple[int, int]]:
        end = guard_before(buffer) + buffer.numel()
        return [(self._start, guard_before(buffer)), (self._start + end, self._size - end)]

    def _map(self, size: int) -> None:
        if size == self._size:
            return
        if self._size:
            checked(cu.cuMemUnmap(self._start, self._size))
            self._size = 0
        handle = checked(cu.cuMemCreate(size, self._properties, 0))
        checked(cu.cuMemMap(self._start, size, 0, handle, 0))
        checked(cu.cuMemRelease(handle))  # the memory stays until it is unmapped
        self._size = size
        access = cu.CUmemAccessDesc()
        access.location.type = self._properties.location.type
        access.location.id = 0
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        checked(cu.cuMemSetAccess(self._start, size, [access], 1))
