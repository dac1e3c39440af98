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

    def upload(self, buffer: torch.Tensor, fill: int) -> int:
        """Returns the address of the copy."""
        needed = guard_before(buffer) + buffer.numel() + GUARD_BYTES
        self._map(-(-needed // self._granule) * self._granule)
        checked(cu.cuMemsetD8(self._start, fill, self._size))
        address = self._start + guard_before(buffer)
        if buffer.numel():
            checked(cu.cuMemcpy(address, buffer.data_ptr(), buffer.numel()))
        return address

    def download(self, buffer: torch.Tensor) -> None:
        if buffer.numel():
            checked(cu.cuMemcpy(buffer.data_ptr(), self._start + guard_before(buffer), buffer.numel()))

    def guards_changed(self, buffer: torch.Tensor, fill: int) -> bool:
        end = guard_before(buffer) + buffer.numel()
        for offset, size in ((0, guard_before(buffer)), (end, self._size - end)):
            guard = np.empty(size, np.uint8)
            checked(cu.cuMemcpyDtoH(guard.ctypes.data, self._start + offset, size))
            if guard.min() != fill or guard.max() != fill:
                return True
        return False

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
