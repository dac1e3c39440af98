"""Answers the calls that hook.cpp passes on: an extension's launches, and those that need mutkern's state."""

import ctypes
import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from mutkern import private_api
from mutkern.compile import nvrtc
from mutkern.compile.kernel import Attributes, Dim3, Kernel, Parameter
from mutkern.device.arguments import Raw
from mutkern.device.base import DeviceError, InvalidLaunch, KernelCrash
from mutkern.device.interop import host_memory
from mutkern.device.interop.launcher import Launcher
from mutkern.device.interop.not_simulated import stored_address
from mutkern.device.interop.shared_object import SharedObject, Symbol
from mutkern.ptx import syntax

# CUDA's statuses, and those of hook.cpp.
_SUCCESS, _INVALID_VALUE, _INVALID_CONFIGURATION, _PASS_ON, _FAILED = 0, 1, 9, -1, -2
_MAX_DYNAMIC_SHARED_SIZE = 8  # of cudaFuncAttribute
_CLUSTER_DIMENSION, _LAUNCH_ATTRIBUTE_BYTES = 4, 72  # of cudaLaunchAttribute
_DEFAULT_SHARED_LIMIT = 48 * 1024
_INT = 2**32 - 1  # the rest of an int's register may hold anything

# The method of `Runtime` for each function of CUDA. Each takes as many of the arguments as it needs.
FORWARDED = {
    "cudaLaunchKernelExC": "launch_with_attributes",
    "cudaMalloc": "allocate",
    "cudaMallocAsync": "allocate",
    "cudaMallocManaged": "allocate_managed",
    "cudaFree": "free",
    "cudaFreeAsync": "free",
    "cudaMemset": "fill",
    "cudaMemsetAsync": "fill",
    "cudaMemcpy": "copy",
    "cudaMemcpyAsync": "copy",
    "cudaMemcpyToSymbol": "copy_to_symbol",
    "cudaMemcpyToSymbolAsync": "copy_to_symbol",
    "cudaMemcpyFromSymbol": "copy_from_symbol",
    "cudaMemcpyFromSymbolAsync": "copy_from_symbol",
    "cudaGetSymbolAddress": "symbol_address",
    "cudaGetLastError": "take_error",
    "cudaPeekAtLastError": "peek_at_error",
    "cudaFuncSetAttribute": "set_attribute",
    "cudaFuncSetCacheConfig": "set_preference",
    "cudaFuncGetAttributes": "get_attributes",
    "cudaOccupancyMaxActiveBlocksPerMultiprocessor": "occupancy",
    "cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags": "occupancy",
}


class NotFollowed(DeviceError):
    """An extension does something that mutkern cannot follow, and that may well be right."""


@dataclass
class DeviceCode:
    """The device code of one variant, and the memory of its `__device__` and `__constant__` variables."""

    launcher: Launcher
    find_unit: Callable[[str], nvrtc.Unit | None]  # by a kernel's demangled name
    variables: Mapping[str, Symbol]  # with the host's copy of each, which has its first value
    sets_shared_limit: bool
    memory: dict[str, torch.Tensor] = field(default_factory=dict)


@dataclass
class Call:
    """One call of an extension's function."""

    code: DeviceCode
    failure: BaseException | None = None  # an exception cannot pass through C++, so it is raised later
    refusal: InvalidLaunch | None = None
    is_refusal_pending: bool = False  # until the code has asked CUDA for its last error


class Runtime:
    """The part of CUDA's runtime that mutkern replaces, for one shared object."""

    def __init__(self, library: SharedObject, note_failure: Callable[[BaseException], None]) -> None:
        self.library, self.calls = library, list[Call]()
        self._note_failure = note_failure
        self._allocations: dict[int, torch.Tensor] = {}
        self._shared_limits: dict[str, int] = {}
        library.set_callback(self._answer)

    def _answer(self, function: bytes, values: Any) -> int:
        name = FORWARDED.get(function.decode(), function.decode())
        if not self.calls and name not in ("free", "take_error", "peek_at_error"):
            self._note_failure(
                NotFollowed(
                    "the extension uses CUDA outside its module's functions, as in a class's method "
                    "or through torch.ops, and mutkern cannot follow that"
                )
            )
            return _FAILED
        try:
            if self.calls and self.calls[-1].failure:
                return _FAILED
            with private_api.without_torch_modes(), private_api.without_dispatch_modes():
                return int(getattr(self, name)(*values[: _count_parameters(name)]))
        except BaseException as error:
            self.calls[-1].failure = error
            return _FAILED

    @property
    def _code(self) -> DeviceCode:
        return self.calls[-1].code

    @property
    def _is_simulated(self) -> bool:
        return self._code.launcher.device.is_simulated

    def unsupported(self, what: int) -> int:
        raise NotFollowed(f"mutkern cannot follow {ctypes.string_at(what).decode()} in the extension")

    def _unit_at(self, stub: int, registered_name: str = "") -> nvrtc.Unit | None:
        symbol = self.library.symbols.at(stub - self.library.base)
        name = registered_name or (symbol and symbol.name)
        return self._code.find_unit(name) if name else None

    def launch(
        self, stub: int, name: int, sizes: int, arguments: int, shared: int, *, cluster: Dim3 | None = None
    ) -> int:
        if (unit := self._unit_at(stub, ctypes.string_at(name).decode() if name else "")) is None:
            return _PASS_ON
        kernel, call = nvrtc.compile_unit(unit), self.calls[-1]
        own = kernel.parameters[: len(kernel.parameters) - len(unit.variables)]
        addresses = (ctypes.c_size_t * len(own)).from_address(arguments) if own else ()
        values = [_argument(kernel, i, p, addresses[i]) for i, p in enumerate(own)]
        values += [Raw(self._variable(variable)) for variable in unit.variables]
        x, y, z, width, height, depth = (ctypes.c_uint * 6).from_address(sizes)
        try:
            self._check_shared(kernel, shared)
            self._code.launcher.launch_cuda(
                unit, (x, y, z), (width, height, depth), shared, values, Attributes(cluster)
            )
        except InvalidLaunch as error:
            call.refusal, call.is_refusal_pending = error, True
            return _INVALID_CONFIGURATION
        except KernelCrash as error:
            if self._is_simulated and stored_address(
                kernel.name, _possible_addresses(kernel.parameters, values)
            ):
                raise NotFollowed(
                    f"{kernel.name} gets a pointer in a struct, a table or an integer, which needs a GPU"
                ) from None
            raise error
        return _SUCCESS

    def launch_with_attributes(self, configuration: int, stub: int, arguments: int) -> int:
        shared, _, attributes, count = (ctypes.c_size_t * 4).from_address(
            configuration + 24
        )  # after two dim3
        places = (attributes + i * _LAUNCH_ATTRIBUTE_BYTES for i in range(count & _INT))
        cluster = None
        for at in places:
            kind, _, x, y, z = (ctypes.c_uint * 5).from_address(at)
            cluster = (x, y, z) if kind == _CLUSTER_DIMENSION else cluster
        return self.launch(stub, 0, configuration, arguments, shared, cluster=cluster)

    def _check_shared(self, kernel: Kernel, shared: int) -> None:
        if not shared:
            return
        static, limit = _static_shared_bytes(kernel.ptx), self._code.launcher.device.shared_limit
        # A limit that a static initialiser has set was not seen.
        if self._shared_limits or not self._code.sets_shared_limit:
            limit = static + self._shared_limits.get(kernel.name, _DEFAULT_SHARED_LIMIT - static)
        if static + shared > limit:
            raise InvalidLaunch(
                f"invalid launch of {kernel.name}: {static + shared} bytes of shared memory "
                f"exceed its limit of {limit}"
            )

    def take_error(self) -> int:
        status = self.peek_at_error()
        if self.calls:
            self.calls[-1].is_refusal_pending = False
        return status

    def peek_at_error(self) -> int:
        if self.calls and self.calls[-1].is_refusal_pending:
            return _INVALID_CONFIGURATION
        return _SUCCESS if not self.calls or self._is_simulated else _PASS_ON

    def set_attribute(self, stub: int, attribute: int, value: int) -> int:
        if (unit := self._unit_at(stub)) is None:
            return _PASS_ON
        if attribute & _INT == _MAX_DYNAMIC_SHARED_SIZE:
            static = _static_shared_bytes(nvrtc.compile_unit(unit).ptx)
            if static + (value & _INT) > self._code.launcher.device.shared_limit:
                if self._is_simulated:  # the code may be right for the GPU that it was written for
                    raise NotFollowed(f"{unit.name} asks for more shared memory than the simulated GPU has")
                return _INVALID_VALUE
            self._shared_limits[unit.name] = value & _INT
        return _SUCCESS

    def set_preference(self, stub: int) -> int:
        return _PASS_ON if self._unit_at(stub) is None else _SUCCESS

    def get_attributes(self, attributes: int, stub: int) -> int:
        """The registers are not known before the driver has assembled a kernel. 256 threads always fit."""
        if (unit := self._unit_at(stub)) is None:
            return _PASS_ON
        static, arch = _static_shared_bytes(nvrtc.compile_unit(unit).ptx), self._code.launcher.device.arch
        dynamic = self._shared_limits.get(unit.name, _DEFAULT_SHARED_LIMIT - static)
        (ctypes.c_size_t * 3).from_address(attributes)[:] = [static, 0, 0]
        (ctypes.c_int * 7).from_address(attributes + 24)[:] = [256, 32, arch, arch, 0, dynamic, -1]
        return _SUCCESS

    def occupancy(self, blocks: int, stub: int, threads: int, shared: int) -> int:
        """One block for each multiprocessor is a size at which any cooperative launch fits."""
        if self._unit_at(stub) is None:
            return _PASS_ON
        fits = threads & _INT <= 1024 and shared <= self._code.launcher.device.shared_limit
        ctypes.c_int.from_address(blocks).value = int(fits)
        return _SUCCESS

    def allocate(self, result: int, size: int) -> int:
        device = "cpu" if self._is_simulated else "cuda"
        return self._keep(result, torch.empty(size, dtype=torch.uint8, device=device))

    def allocate_managed(self, result: int, size: int) -> int:
        memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=not self._is_simulated)
        return self._keep(result, memory)

    def _keep(self, result: int, memory: torch.Tensor) -> int:
        host_memory.remember(memory.fill_(self._code.launcher.fill))
        self._allocations[memory.data_ptr()] = memory
        ctypes.c_size_t.from_address(result).value = memory.data_ptr()
        return _SUCCESS

    def free(self, address: int) -> int:
        return _PASS_ON if self._allocations.pop(address, None) is None and address else _SUCCESS

    def fill(self, address: int, value: int, size: int) -> int:
        if not self._is_simulated:
            return _PASS_ON
        if size and host_memory.memory_from(address, thoroughly=True) is None:
            return _INVALID_VALUE
        _bytes_at(address, size, "cudaMemset").fill_(value & 0xFF)
        return _SUCCESS

    def copy(self, target: int, source: int, size: int) -> int:
        if not self._is_simulated:
            return _PASS_ON
        if size and not (target and source):
            return _INVALID_VALUE
        _bytes_at(target, size, "cudaMemcpy").copy_(_bytes_at(source, size, "cudaMemcpy").clone())
        return _SUCCESS

    def _variable(self, name: str) -> torch.Tensor:
        if name not in self._code.memory:
            symbol, device = self._code.variables[name], "cpu" if self._is_simulated else "cuda"
            first = _host_bytes(self.library.base + symbol.offset, symbol.size)
            self._code.memory[name] = first.to(device, copy=True)
            host_memory.remember(self._code.memory[name])
        return self._code.memory[name]

    def _variable_at(self, address: int) -> torch.Tensor:
        for name, symbol in self._code.variables.items():
            if symbol.offset == address - self.library.base:
                return self._variable(name)
        raise NotFollowed("mutkern cannot follow the device variable that the extension's host code uses")

    def symbol_address(self, result: int, symbol: int) -> int:
        ctypes.c_size_t.from_address(result).value = self._variable_at(symbol).data_ptr()
        return _SUCCESS

    def copy_to_symbol(self, symbol: int, source: int, size: int, offset: int) -> int:
        if offset + size > len(variable := self._variable_at(symbol)):
            return self._refuse("cudaMemcpyToSymbol", offset + size, len(variable))
        variable[offset : offset + size].copy_(_bytes_at(source, size, "cudaMemcpyToSymbol"))
        return _SUCCESS

    def copy_from_symbol(self, target: int, symbol: int, size: int, offset: int) -> int:
        if offset + size > len(variable := self._variable_at(symbol)):
            return self._refuse("cudaMemcpyFromSymbol", offset + size, len(variable))
        _bytes_at(target, size, "cudaMemcpyFromSymbol").copy_(variable[offset : offset + size])
        return _SUCCESS

    def _refuse(self, function: str, end: int, size: int) -> int:
        self.calls[-1].refusal = InvalidLaunch(f"{function} reaches byte {end} of a variable of {size} bytes")
        self.calls[-1].is_refusal_pending = True
        return _INVALID_VALUE


@functools.cache
def _count_parameters(method: str) -> int:
    return int(getattr(Runtime, method).__code__.co_argcount) - 1


@functools.lru_cache(maxsize=64)
def _static_shared_bytes(ptx: str) -> int:
    module = syntax.parse(ptx)
    variables = (*module.variables, *module.entry.variables(".shared"))
    return sum(variable.size for variable in variables if variable.space == "shared")


def _host_bytes(address: int, size: int) -> torch.Tensor:
    if not size:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


def _is_host_memory(address: int) -> bool:
    """Whether this process can read an address. A GPU's memory is mapped without that right."""
    with open("/proc/self/maps") as maps:  # noqa: PTH123
        spans = re.findall(r"^(\w+)-(\w+) r", maps.read(), re.M)
    return any(int(low, 16) <= address < int(high, 16) for low, high in spans)


def _bytes_at(address: int, size: int, function: str) -> torch.Tensor:
    memory = host_memory.memory_from(address)
    if memory is None or not len(memory):  # the host's own memory may begin where a tensor ends
        if not size or _is_host_memory(address):
            return _host_bytes(address, size)
        if (memory := host_memory.memory_from(address, thoroughly=True)) is None:
            raise NotFollowed(f"mutkern cannot follow a pointer that {function} was given")
    if size > len(memory):
        raise KernelCrash(f"{function} reaches {size - len(memory)} bytes past the end of a tensor")
    return memory[:size]


def _argument(kernel: Kernel, index: int, parameter: Parameter, place: int) -> Raw | None:
    if not parameter.pointer:
        return Raw(ctypes.string_at(place, parameter.size))
    if not (address := ctypes.c_size_t.from_address(place).value):
        return None
    if (memory := host_memory.memory_from(address, thoroughly=True)) is None:
        raise NotFollowed(
            f"argument {index + 1} of {kernel.name} points neither into a tensor nor into memory "
            "from cudaMalloc, so mutkern cannot follow it"
        )
    return Raw(memory)


def _possible_addresses(parameters: tuple[Parameter, ...], values: list[Raw | None]) -> list[int]:
    """The 64-bit words of the arguments, and the first ones of each array that could hold pointers."""
    words = []
    for parameter, argument in zip(parameters, values, strict=False):
        if argument and parameter.kind != "float" and (parameter.size >= 8 or parameter.kind == "void"):
            value = argument.value
            data = value if isinstance(value, bytes) else value[:512].numpy().tobytes()
            words += memoryview(data[: len(data) // 8 * 8]).cast("Q").tolist()
    return words
