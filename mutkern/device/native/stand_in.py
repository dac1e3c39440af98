"""A stand-in for CUDA's runtime, with which a built project runs on the simulator.

A device pointer is the simulator's own address, so pointers in structs and tables need no translation.
"""

import functools
import inspect
import itertools
import mmap
import re
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import torch

from mutkern.compile.kernel import Kernel
from mutkern.device.base import InvalidLaunch, NotSimulated, TooLarge, Trace
from mutkern.device.native import pointers, properties
from mutkern.device.native.runtime import (
    CLUSTER,
    INT,
    INVALID_CONFIGURATION,
    INVALID_VALUE,
    SUCCESS,
    SUFFIX,
    Allocation,
    Call,
    Instructions,
    Listener,
    NativeLaunch,
    Runtime,
)
from mutkern.device.process import Process
from mutkern.device.simulator import layout
from mutkern.device.simulator.machine import MAX_BYTES
from mutkern.device.simulator.symbols import Symbols
from mutkern.ptx import syntax

_SLOTS = range(layout.FIRST_BUFFER, layout.MAX_REGIONS)
_HOST_SLOTS = range(layout.FIRST_BUFFER, 80)  # the host must be able to map these addresses
_FIXED_MAPPING = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x100000  # MAP_FIXED_NOREPLACE
_DEFAULT_SHARED_BYTES, _MAX_DYNAMIC_SHARED_SIZE, _INVALID_DEVICE, _INVALID_SYMBOL = 48 * 1024, 8, 101, 13
_NOTHING_TO_DO = """cudaStreamDestroy cudaStreamWaitEvent cudaEventRecord cudaEventRecordWithFlags
cudaEventDestroy cudaFuncSetCacheConfig cudaDeviceSetCacheConfig cudaDeviceSetLimit cudaSetDeviceFlags
cudaDeviceReset cudaMemAdvise cudaMemPrefetchAsync cudaProfilerStart cudaProfilerStop
cublasDestroy cublasLtDestroy cublasSetMathMode cublasSetStream cublasSetWorkspace"""
_NEW_HANDLES = """cudaStreamCreate cudaStreamCreateWithFlags cudaStreamCreateWithPriority cudaEventCreate
cudaEventCreateWithFlags cublasCreate cublasLtCreate"""
_WAITS = "cudaDeviceSynchronize cudaStreamSynchronize cudaEventSynchronize cudaStreamQuery cudaEventQuery"
# These need no GPU, and go to CUDA itself.
_WORKING = r"cudaGetError(String|Name)|cudaRuntimeGetVersion|cublas(Lt)?GetStatus(String|Name)"
WRAPPED = rf"(?!({_WORKING})$)(cu(da|blas|dnn|fft|solver|sparse|rand)?|nccl)[A-Z]\w*"
_LIBRARY_CALL = r"cublas\w*(gem[mv]|Gemm|Matmul|axpy|dot|scal|geam)\w*|cu(dnn|solver|sparse|rand)\w*Create\w*"
_LIBRARY_CALL += r"|cufftPlan\w+|ncclCommInit\w+|cuLaunchKernel\w*|cuTensorMap\w+"


class StandIn(Runtime):
    """Every call takes effect at once, whatever its stream."""

    HANDLERS: ClassVar = {
        **Runtime.HANDLERS,
        **dict.fromkeys(_NOTHING_TO_DO.split(), "succeed"),
        **dict.fromkeys(_NEW_HANDLES.split(), "new_handle"),
        **dict.fromkeys(_WAITS.split(), "wait"),
        **dict.fromkeys(("cudaMalloc", "cudaMallocAsync"), "allocate"),
        **dict.fromkeys(("cudaMallocManaged", "cudaMallocHost", "cudaHostAlloc"), "allocate_managed"),
        **dict.fromkeys(("cudaFree", "cudaFreeAsync", "cudaFreeHost"), "free"),
        **dict.fromkeys(("cudaMemcpy", "cudaMemcpyAsync"), "copy"),
        **dict.fromkeys(("cudaMemcpy2D", "cudaMemcpy2DAsync"), "copy_rows"),
        **dict.fromkeys(("cudaMemset", "cudaMemsetAsync"), "fill"),
        **dict.fromkeys(("cudaMemcpyToSymbol", "cudaMemcpyToSymbolAsync"), "copy_to_symbol"),
        **dict.fromkeys(("cudaMemcpyFromSymbol", "cudaMemcpyFromSymbolAsync"), "copy_from_symbol"),
        "cudaMallocPitch": "allocate_rows",
        "cudaHostGetDevicePointer": "same_pointer",
        "cudaGetSymbolAddress": "symbol_address",
        "cudaGetLastError": "take_error",
        "cudaPeekAtLastError": "peek_at_error",
        "cudaGetDeviceCount": "device_count",
        "cudaGetDevice": "device_number",
        "cudaSetDevice": "set_device",
        "cudaGetDeviceProperties": "device_properties",
        "cudaDeviceGetAttribute": "device_attribute",
        "cudaDriverGetVersion": "driver_version",
        "cudaMemGetInfo": "memory_info",
        "cudaEventElapsedTime": "elapsed_time",
        "cudaStreamIsCapturing": "is_capturing",
        "cudaFuncSetAttribute": "set_attribute",
        "cudaFuncGetAttributes": "function_attributes",
        "cudaOccupancyMaxActiveBlocksPerMultiprocessor": "occupancy",
        "cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags": "occupancy",
    }

    def __init__(self, process: Process, listener: Listener) -> None:
        super().__init__(process, listener)
        self._memory: dict[int, torch.Tensor] = {}  # by slot
        self._variables: dict[int, int] = {}  # the device's address, by the host's
        self._shared_limits: dict[int, int] = {}
        self._strays: set[Allocation] = set()
        self._handles, self._error = itertools.count(0x1000, 16), SUCCESS

    def answer(self, call: Call) -> int:
        status = super().answer(call)
        if status and call.name not in ("chosen", "cudaGetLastError"):
            self._error = status
        return status

    def unknown(self) -> int:
        name = re.sub(f"{SUFFIX}$", "", self._call.name)
        what = (
            "a kernel that the build did not compile" if "Launch" in name and name in self.HANDLERS else name
        )
        raise NotSimulated(lacks(what))

    def succeed(self) -> int:
        return SUCCESS

    def _give(self, layout: str, address: int, *values: float) -> int:
        if not address:
            return INVALID_VALUE
        self.process.pack(layout, address, *values)
        return SUCCESS

    def new_handle(self, result: int) -> int:
        return self._give("Q", result, next(self._handles))

    def wait(self) -> int:
        self.listener.synchronised(self)
        return SUCCESS

    def take_error(self) -> int:
        error, self._error = self._error, SUCCESS
        return error

    def peek_at_error(self) -> int:
        return self._error

    def device_count(self, result: int) -> int:
        return self._give("i", result, 1)

    def device_number(self, result: int) -> int:
        return self._give("i", result, 0)

    def set_device(self, number: int) -> int:
        return _INVALID_DEVICE if number & INT else SUCCESS

    def device_properties(self, result: int, number: int) -> int:
        self.process.write(
            result, properties.structure(self.listener.device.capability, self.listener.headers())
        )
        return self.set_device(number)

    def device_attribute(self, result: int, attribute: int) -> int:
        if (value := properties.attributes(self.listener.device.capability).get(attribute & INT)) is None:
            raise NotSimulated(lacks(f"the device attribute number {attribute & INT}"))
        return self._give("i", result, value)

    def driver_version(self, result: int) -> int:
        return self._give("i", result, properties.DRIVER_VERSION)

    def memory_info(self, free: int, total: int) -> int:
        used = sum(allocation.size for allocation in self.allocations.values())
        return self._give("Q", free, properties.MEMORY_BYTES - used) or self._give(
            "Q", total, properties.MEMORY_BYTES
        )

    def elapsed_time(self, result: int) -> int:
        return self._give("f", result, 1.0)

    def is_capturing(self, stream: int, result: int) -> int:
        return self._give("i", result, 0)

    def same_pointer(self, result: int, address: int) -> int:
        return self._give("Q", result, address)

    def allocate(self, result: int, size: int) -> int:
        return self._give("Q", result, self._allocate(size, _SLOTS[::-1]).address if size else 0)

    def allocate_rows(self, result: int, pitch: int, width: int, height: int) -> int:
        return self._give("Q", pitch, row := -(-width // 512) * 512) or self.allocate(result, row * height)

    def allocate_managed(self, result: int, size: int) -> int:
        allocation = self._allocate(max(size, 1), _HOST_SLOTS)
        allocation.is_managed, access = True, mmap.PROT_READ | mmap.PROT_WRITE
        arguments = (allocation.address, allocation.size, access, _FIXED_MAPPING, -1, 0)
        if self.process.call(self.process.symbol("mmap"), *arguments) != allocation.address:
            raise NotSimulated(lacks("managed memory on this machine, whose addresses are too short"))
        self.process.write(allocation.address, self._contents(allocation).numpy().tobytes())
        return self._give("Q", result, allocation.address)

    def _allocate(self, size: int, slots: range) -> Allocation:
        if size > MAX_BYTES:
            raise TooLarge(
                f"the program allocates {size / 2**30:.1f} GiB; the simulator takes {MAX_BYTES >> 30} GiB"
            )
        if (slot := next((slot for slot in slots if slot not in self._memory), None)) is None:
            raise NotSimulated(lacks(f"room for more than {len(slots)} such allocations at once"))
        self._memory[slot] = torch.full((size,), self.listener.fill, dtype=torch.uint8)
        self.allocations[slot << layout.REGION_BITS] = allocation = Allocation(
            slot << layout.REGION_BITS, size
        )
        return allocation

    def _contents(self, allocation: Allocation) -> torch.Tensor:
        return self._memory[allocation.address >> layout.REGION_BITS]

    def free(self, address: int) -> int:
        if (allocation := self.allocations.pop(address, None)) is None:
            return INVALID_VALUE if address else SUCCESS
        del self._memory[address >> layout.REGION_BITS]
        if allocation.is_managed:
            self.process.call(self.process.symbol("munmap"), address, allocation.size)
        return SUCCESS

    def _on_device(self, address: int) -> Allocation | None:
        """The allocation that an address is in or near, unless the host can use it."""
        slot = (address + 2 ** (layout.REGION_BITS - 8)) >> layout.REGION_BITS
        allocation = self.allocations.get(slot << layout.REGION_BITS)
        return allocation if allocation and not allocation.is_managed else None

    def _fits(self, address: int, size: int) -> bool:
        allocation = self._on_device(address) or self.allocation_at(address)
        return bool(address) and (
            not allocation or 0 <= address - allocation.address <= allocation.size - size
        )

    def _read(self, address: int, size: int) -> bytes:
        if allocation := self._on_device(address):
            return self._contents(allocation)[address - allocation.address :][:size].numpy().tobytes()
        return self.process.read(address, size)

    def _write(self, address: int, data: bytes) -> None:
        if allocation := self._on_device(address):
            self._contents(allocation).numpy()[address - allocation.address :][: len(data)] = np.frombuffer(
                data, np.uint8
            )
        else:
            self.process.write(address, data)

    def copy(self, target: int, source: int, size: int) -> int:
        if size and not (self._fits(target, size) and self._fits(source, size)):
            return INVALID_VALUE
        self._write(target, self._read(source, size))
        to, of = self._on_device(target), self._on_device(source)
        if of and not to:
            self.listener.downloaded(self, of, source, target, size)
        elif to and not of:
            self.listener.uploaded(self, to, target, source, size)
        return SUCCESS

    def copy_rows(
        self, target: int, target_pitch: int, source: int, pitch: int, width: int, height: int
    ) -> int:
        statuses = (
            self.copy(target + row * target_pitch, source + row * pitch, width) for row in range(height)
        )
        return next(filter(None, statuses), SUCCESS)

    def fill(self, address: int, value: int, size: int) -> int:
        if size and not (self.allocation_at(address) and self._fits(address, size)):
            return INVALID_VALUE
        self._write(address, bytes([value & 0xFF]) * size)
        return SUCCESS

    def _variable(self, host: int) -> int:
        if host not in self._variables and (symbol := self.symbol(host)):
            (first := Symbols()).place(self.listener.variable(*symbol))
            self._variables[host] = self._allocate(len(first.module), _SLOTS[::-1]).address
            self._write(self._variables[host], bytes(first.module))
        return self._variables.get(host, 0)

    def symbol_address(self, result: int, symbol: int) -> int:
        return self._give("Q", result, address) if (address := self._variable(symbol)) else _INVALID_SYMBOL

    def copy_to_symbol(self, symbol: int, source: int, size: int, offset: int) -> int:
        return (
            self.copy(address + offset, source, size)
            if (address := self._variable(symbol))
            else _INVALID_SYMBOL
        )

    def copy_from_symbol(self, target: int, symbol: int, size: int, offset: int) -> int:
        return (
            self.copy(target, address + offset, size)
            if (address := self._variable(symbol))
            else _INVALID_SYMBOL
        )

    def _compiled(self, stub: int) -> tuple[int, int]:
        """A kernel's architecture, by which CUB chooses its code, and its static shared bytes."""
        kernel = (symbol := self.symbol(stub)) and self.listener.kernel(*symbol)
        return _describe(kernel.ptx) if kernel else (self.listener.device.arch, 0)

    def _shared_limit(self, stub: int) -> int:
        return self._shared_limits.get(stub, _DEFAULT_SHARED_BYTES - self._compiled(stub)[1])

    def set_attribute(self, stub: int, attribute: int, value: int) -> int:
        if attribute & INT == _MAX_DYNAMIC_SHARED_SIZE:
            if self._compiled(stub)[1] + (value & INT) > self.listener.device.shared_limit:
                return INVALID_VALUE
            self._shared_limits[stub] = value & INT
        return SUCCESS

    def function_attributes(self, result: int, stub: int) -> int:
        """The registers are not counted, so any block fits."""
        arch, static = self._compiled(stub)
        return self._give("3Q7i", result, static, 0, 0, 1024, 32, arch, arch, 0, self._shared_limit(stub), -1)

    def occupancy(self, result: int, stub: int, threads: int, shared: int) -> int:
        """One block for each multiprocessor is a size at which any cooperative launch fits."""
        return self._give("i", result, threads & INT <= 1024 and shared <= self.listener.device.shared_limit)

    def run(self, launch: NativeLaunch, how: Instructions) -> None:
        name = pointers.short_name(launch.name)
        if (launch.attribute(CLUSTER) or (1, 1, 1)) != (1, 1, 1):
            raise NotSimulated(lacks("a launch in clusters"))
        if launch.shared > (limit := self._shared_limit(launch.stub)):
            raise InvalidLaunch(
                f"invalid launch of {name}: {launch.shared} bytes of shared memory exceed {limit}"
            )
        variables = [
            self._variable(self.host_variable(launch.stub, name)) for name, _ in launch.kernel.variables
        ]
        arguments = [*launch.arguments, *(address.to_bytes(8, "little") for address in variables)]
        used = list(self._reachable([word for *_, word in pointers.words_in(arguments)]))
        slots = {allocation.address >> layout.REGION_BITS for allocation in used}
        nothing = torch.zeros(0, dtype=torch.uint8)
        buffers = [
            self._memory[s] if s in slots else nothing for s in range(_SLOTS[0], max(slots, default=0) + 1)
        ]
        bound, trace = launch.as_launch(buffers, arguments), Trace()
        self._load(Kernel(name, launch.kernel.ptx, ()))(bound, how.run_options, trace)
        for allocation in (allocation for allocation in used if allocation.is_managed):
            self.process.write(allocation.address, self._contents(allocation).numpy().tobytes())
        self._strays |= {*used} if trace.stray_write else set()
        how.on_end(trace)

    def _reachable(self, addresses: list[int]) -> Iterator[Allocation]:
        """Yields the allocations that the addresses lead to, directly or through pointers in others."""
        seen, half = set[int](), 2 ** (layout.REGION_BITS - 1)
        for address in addresses:
            start = (address + half) >> layout.REGION_BITS << layout.REGION_BITS
            if start in seen or not (allocation := self.allocations.get(start)):
                continue
            seen.add(start)
            data = self._contents(allocation).numpy()
            if allocation.is_managed:
                data[:] = np.frombuffer(self.process.read(start, allocation.size), np.uint8)
            words = data[: len(data) // 8 * 8].view(np.uint64)
            slots = np.unique(words[words < layout.MAX_REGIONS << layout.REGION_BITS] >> layout.REGION_BITS)
            addresses += [int(slot) << layout.REGION_BITS for slot in slots]
            yield allocation

    def has_stray_writes(self, allocations: list[Allocation]) -> bool:
        return not self._strays.isdisjoint(allocations)

    def refuse(self, launch: NativeLaunch) -> int:
        return INVALID_CONFIGURATION


def lacks(what: str) -> str:
    return f"the simulator's stand-in for CUDA lacks {what}, so this needs a GPU"


def is_lacking(function: str) -> bool:
    """Whether it names a function of CUDA's runtime or libraries that the stand-in does not have."""
    from cuda.bindings import runtime

    is_known = inspect.isroutine(getattr(runtime, function, None)) or re.fullmatch(_LIBRARY_CALL, function)
    return bool(is_known and re.fullmatch(WRAPPED, function)) and function not in StandIn.HANDLERS


@functools.cache
def _describe(ptx: str) -> tuple[int, int]:
    module = syntax.parse(ptx)
    variables = (*module.variables, *module.entry.variables(".shared"))
    arch = int(re.findall(r"\d+", module.target)[0])
    return arch, sum(variable.size for variable in variables if variable.space == "shared")
