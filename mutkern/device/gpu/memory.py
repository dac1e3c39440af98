"""GPU memory for the copies of a launch's tensors, from the driver's virtual memory API."""

from __future__ import annotations

import ctypes
import functools

import numpy as np
import torch
from cuda.bindings import driver as cu

from mutkern.device.base import GUARD_BYTES, DeviceError, Launch, guard_before, round_up
from mutkern.device.gpu.driver import checked
from mutkern.ptx.addresses import WINDOW_BYTES, WINDOWS

# The least distance between two tensors. An int32 index into 8-byte elements reaches 16 GiB either way.
_UNMAPPED_BYTES = 32 * 2**30
_CHUNK_BYTES = 2**21
_SEARCHED_BYTES, _MOST_CANDIDATES = 2**16, 64  # of each argument, for pointers

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t


class Arena:
    """A reserved range of addresses, divided into equal windows with one slot at the end of each.

    The regular layout lets an instrumented kernel see from an address alone that it is not mapped.
    """

    def __init__(self) -> None:
        self._starts = [_reserve()]
        self._slots: list[Slot] = []
        self.start = self._starts[0]

    def slots(self, count: int) -> list[Slot]:
        while len(self._slots) < count:
            # The last window stays empty, so that an overrun of the last slot is still in the arena.
            number, window = divmod(len(self._slots), WINDOWS - 1)
            if number == len(self._starts):  # the address checks cover only the first range
                self._starts.append(_reserve())
            self._slots.append(Slot(self._starts[number] + (window + 1) * WINDOW_BYTES))
        return self._slots[:count]

    def release(self) -> None:
        for slot in self._slots:
            slot.unmap()


def _reserve() -> int:
    return int(checked(cu.cuMemAddressReserve(WINDOWS * WINDOW_BYTES, 0, 0, 0)))


class Slot:
    """GPU memory for the copy of one tensor, between two guard bands, with nothing else mapped near it.

    In an allocator's pool, what an out-of-bounds access hits depends on what ran before. Here an access
    beyond the guard bands always crashes.
    """

    def __init__(self, end: int) -> None:
        self._properties = cu.CUmemAllocationProp()
        self._properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._properties.location.id = 0
        smallest = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._granularity = checked(cu.cuMemGetAllocationGranularity(self._properties, smallest))
        self._end, self.size = end, 0
        self._buffer_bytes = self.address = 0

    def allocate(self, buffer: torch.Tensor) -> None:
        """Maps enough memory for a copy of the buffer and its guard bands, and sets `address`."""
        needed = guard_before(buffer) + buffer.numel() + GUARD_BYTES
        if needed > WINDOW_BYTES - _UNMAPPED_BYTES:
            raise DeviceError(f"a tensor of {buffer.numel() >> 30} GiB is too large to copy")
        self._map(round_up(needed, self._granularity))
        self.address, self._buffer_bytes = self._end - self.size + guard_before(buffer), buffer.numel()

    def upload(self, buffer: torch.Tensor, stream: int) -> None:
        if buffer.numel():
            checked(cu.cuMemcpyAsync(self.address, buffer.data_ptr(), buffer.numel(), stream))

    def download(self, buffer: torch.Tensor) -> None:
        if buffer.numel():
            checked(cu.cuMemcpy(buffer.data_ptr(), self.address, buffer.numel()))

    def fill_guards(self, fill: int, stream: int) -> None:
        for start, end in self._guards():
            checked(cu.cuMemsetD8Async(start, fill, end - start, stream))

    def guards_changed(self, fill: int) -> bool:
        for start, end in self._guards():
            for address in range(start, end, _CHUNK_BYTES):
                size = min(_CHUNK_BYTES, end - address)
                checked(cu.cuMemcpyDtoH(_pinned_chunk(), address, size))
                if _memcmp(_pinned_chunk(), _chunk_of(fill), size):
                    return True
        return False

    def _guards(self) -> list[tuple[int, int]]:
        return [(self._end - self.size, self.address), (self.address + self._buffer_bytes, self._end)]

    def unmap(self) -> None:
        if self.size:
            checked(cu.cuMemUnmap(self._end - self.size, self.size))
            self.size = 0

    def _map(self, size: int) -> None:
        if size == self.size:
            return
        self.unmap()
        handle = checked(cu.cuMemCreate(size, self._properties, 0))
        checked(cu.cuMemMap(self._end - size, size, 0, handle, 0))
        checked(cu.cuMemRelease(handle))  # the memory stays until it is unmapped
        self.size = size
        access = cu.CUmemAccessDesc()
        access.location.type = self._properties.location.type
        access.location.id = 0
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        checked(cu.cuMemSetAccess(self._end - size, size, [access], 1))


def holds_pointers(launch: Launch, arena: Arena) -> bool:
    """Whether an argument or a tensor holds the address of GPU memory, as a table of pointers does.

    An address in the arena was left by an earlier launch, in a tensor map for example.
    """
    values = [argument for argument in launch.arguments if isinstance(argument, bytes)]
    for data in (*values, *(buffer[:_SEARCHED_BYTES].cpu().numpy().tobytes() for buffer in launch.buffers)):
        words = np.frombuffer(data, np.uint64, len(data) // 8)
        words = words[(words < arena.start) | (words >= arena.start + WINDOWS * WINDOW_BYTES)]
        for word in words[(words >= 2**32) & (words < 2**48)][:_MOST_CANDIDATES]:
            status, *_ = cu.cuPointerGetAttribute(
                cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, int(word)
            )
            if status == cu.CUresult.CUDA_SUCCESS:
                return True
    return False


@functools.cache
def _pinned_chunk() -> int:
    return int(checked(cu.cuMemAllocHost(_CHUNK_BYTES)))


@functools.cache
def _chunk_of(fill: int) -> bytes:
    return bytes([fill]) * _CHUNK_BYTES
