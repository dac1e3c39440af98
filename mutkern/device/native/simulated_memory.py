"""The device memory of a program that runs on the simulator.

A device pointer is the simulator's own address, so pointers in structs and tables need no translation.
"""

import contextlib
import mmap
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from mutkern.device.base import NotSimulated, TooLarge
from mutkern.device.native.runtime import Allocation
from mutkern.device.process import Process
from mutkern.device.simulator.layout import FIRST_BUFFER, MAX_REGIONS, REGION_BITS
from mutkern.device.simulator.machine import MAX_BYTES

_REGIONS = range(FIRST_BUFFER, MAX_REGIONS)
_HOST_REGIONS = range(FIRST_BUFFER, 80)  # the host must be able to map these addresses
_FIXED_MAPPING = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x100000  # MAP_FIXED_NOREPLACE
_NEAR_BYTES = 2**32  # a pointer this far before an allocation still belongs to it


def lacks(what: str) -> str:
    return f"the simulator's stand-in for CUDA lacks {what}, so this needs a GPU"


class SimulatedMemory:
    """Each allocation is one region of the simulator. A managed one is also mapped in the process."""

    def __init__(self, process: Process, allocations: dict[int, Allocation], fill: int) -> None:
        self._process, self._allocations, self._fill = process, allocations, fill
        self._contents: dict[Allocation, NDArray[np.uint8]] = {}

    def allocate(self, size: int, is_managed: bool = False) -> int:
        if size > MAX_BYTES:
            raise TooLarge(f"it allocates {size / 2**30:.1f} GiB; the simulator takes {MAX_BYTES >> 30} GiB")
        regions = _HOST_REGIONS if is_managed else _REGIONS  # a launch pays for each one below its highest
        starts = (region << REGION_BITS for region in regions)
        if (start := next((start for start in starts if start not in self._allocations), None)) is None:
            raise NotSimulated(lacks(f"room for more than {len(regions)} allocations at once"))
        self._allocations[start] = allocation = Allocation(start, size, is_managed)
        self._contents[allocation] = torch.full((size,), self._fill, dtype=torch.uint8, device="cpu").numpy()
        if is_managed:
            arguments = (start, size, mmap.PROT_READ | mmap.PROT_WRITE, _FIXED_MAPPING, -1, 0)
            if self._process.call(self._process.symbol("mmap"), *arguments) != start:
                raise NotSimulated(lacks("managed memory on this machine, whose addresses are too short"))
            self._process.write(start, self._contents[allocation].tobytes())
        return start

    def free(self, address: int) -> bool:
        if allocation := self._allocations.pop(address, None):
            del self._contents[allocation]
            if allocation.is_managed:
                self._process.call(self._process.symbol("munmap"), address, allocation.size)
        return allocation is not None

    def _near(self, address: int) -> Allocation | None:
        return self._allocations.get((address + _NEAR_BYTES) >> REGION_BITS << REGION_BITS)

    def on_device(self, address: int) -> Allocation | None:
        """The allocation that an address is in or near, unless the host can use it."""
        return allocation if (allocation := self._near(address)) and not allocation.is_managed else None

    def fits(self, address: int, size: int) -> bool:
        """Whether these bytes lie within one allocation, or else may be the host's."""
        allocation = self._near(address)
        return 0 <= address - allocation.address <= allocation.size - size if allocation else bool(address)

    def read(self, address: int, size: int) -> bytes:
        if allocation := self.on_device(address):
            return self._contents[allocation][address - allocation.address :][:size].tobytes()
        return self._process.read(address, size)

    def write(self, address: int, data: bytes) -> None:
        if allocation := self.on_device(address):
            self._contents[allocation][address - allocation.address :][: len(data)] = np.frombuffer(
                data, np.uint8
            )
        else:
            self._process.write(address, data)

    def reachable(self, pointers: Iterable[int]) -> list[Allocation]:
        """The allocations that the pointers lead to, directly or through pointers in others."""
        found, addresses = list[Allocation](), list(pointers)
        for allocation in map(self._near, addresses):
            if allocation and allocation not in found:
                found.append(allocation)
                data = self._contents[allocation]
                if allocation.is_managed:
                    data[:] = np.frombuffer(self._process.read(allocation.address, allocation.size), np.uint8)
                words = data[: len(data) // 8 * 8].view(np.uint64)
                regions = np.unique(words[words < MAX_REGIONS << REGION_BITS] >> REGION_BITS)
                addresses += [int(region) << REGION_BITS for region in regions]
        return found

    @contextlib.contextmanager
    def as_buffers(self, used: list[Allocation]) -> Iterator[list[torch.Tensor]]:
        """Yields a launch's buffers, each in the place of its region. Only those `used` are copied."""
        own = {a.address >> REGION_BITS: self._contents[a] for a in used}
        nothing = np.zeros(0, np.uint8)
        yield [torch.from_numpy(own.get(r, nothing)) for r in range(FIRST_BUFFER, max(own, default=0) + 1)]
        for allocation in (allocation for allocation in used if allocation.is_managed):
            self._process.write(allocation.address, self._contents[allocation].tobytes())
