"""A stand-in for CUDA's runtime, with which a built project runs on the simulator."""

import functools
import inspect
import itertools
import re
from typing import ClassVar

from mutkern.compile.kernel import Kernel
from mutkern.device.base import InvalidLaunch, NotSimulated, Trace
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
from mutkern.device.native.simulated_memory import SimulatedMemory, lacks
from mutkern.device.process import Process
from mutkern.device.simulator.symbols import Symbols
from mutkern.ptx import syntax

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
        self._memory = SimulatedMemory(process, self.allocations, listener.fill)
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
        return self._give("Q", result, self._memory.allocate(size) if size else 0)

    def allocate_rows(self, result: int, pitch: int, width: int, height: int) -> int:
        return self._give("Q", pitch, row := -(-width // 512) * 512) or self.allocate(result, row * height)

    def allocate_managed(self, result: int, size: int) -> int:
        return self._give("Q", result, self._memory.allocate(max(size, 1), is_managed=True))

    def free(self, address: int) -> int:
        return SUCCESS if not address or self._memory.free(address) else INVALID_VALUE

    def copy(self, target: int, source: int, size: int) -> int:
        if size and not (self._memory.fits(target, size) and self._memory.fits(source, size)):
            return INVALID_VALUE
        self._memory.write(target, self._memory.read(source, size))
        to, of = self._memory.on_device(target), self._memory.on_device(source)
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
        if size and not (self.allocation_at(address) and self._memory.fits(address, size)):
            return INVALID_VALUE
        self._memory.write(address, bytes([value & 0xFF]) * size)
        return SUCCESS

    def _variable(self, host: int) -> int:
        if host not in self._variables and (symbol := self.symbol(host)):
            (first := Symbols()).place(self.listener.variable(*symbol))
            self._variables[host] = self._memory.allocate(len(first.module))
            self._memory.write(self._variables[host], bytes(first.module))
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
        used, trace = self._memory.reachable(word for *_, word in pointers.words_in(arguments)), Trace()
        with self._memory.as_buffers(used) as buffers:
            run = self._load(Kernel(name, launch.kernel.ptx, ()))
            run(launch.as_launch(buffers, arguments), how.run_options, trace)
        self._strays |= {*used} if trace.stray_write else set()
        how.on_end(trace)

    def has_stray_writes(self, allocations: list[Allocation]) -> bool:
        return not self._strays.isdisjoint(allocations)

    def refuse(self, launch: NativeLaunch) -> int:
        return INVALID_CONFIGURATION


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
