"""Runs a built project's launches on the GPU: with the variant's code, on the project's own memory."""

import math
import struct
from typing import ClassVar

from mutkern.compile.kernel import Kernel
from mutkern.device.base import GUARD_BYTES, DeviceError, InvalidLaunch, Pointer, Structure, Trace, round_up
from mutkern.device.gpu import torch_memory
from mutkern.device.gpu.in_place import Configuration, InPlace
from mutkern.device.native import pointers
from mutkern.device.native.runtime import (
    CLUSTER,
    COOPERATIVE,
    INT,
    INVALID_VALUE,
    PASS_ON,
    SUCCESS,
    SUFFIX,
    Allocation,
    Instructions,
    Listener,
    NativeLaunch,
    Runtime,
)
from mutkern.device.process import Process, ThisProcess

_LAUNCH, _ATTRIBUTES, _SYMBOL_ADDRESS = range(3)
_FUNCTION_ATTRIBUTES = struct.Struct("<24x2i12xi208x")  # the most threads, registers and dynamic shared bytes
_PAGE_BYTES = 4096


class GpuRuntime(Runtime):
    """Memory from cudaMalloc gets guard bands. Kernels are waited for only where the program waits."""

    HANDLERS: ClassVar = {
        **Runtime.HANDLERS,
        "cudaMalloc": "allocate",
        "cudaMallocManaged": "allocate_managed",
        "cudaFree": "free",
        "cudaFreeAsync": "free",
        "cudaMemcpy": "copy",
        "cudaMemcpyAsync": "copy_on_stream",
        "cudaMemset": "fill",
        "cudaMemsetAsync": "fill",
        "cudaGraphLaunch": "replay",
        "cudaGraphAddKernelNode": "add_node",
        "cudaGetFuncBySymbol": "hand_out",
        "cudaGetKernel": "hand_out",
        "cudaDeviceReset": "reset",
        **dict.fromkeys(("cudaDeviceSynchronize", "cudaStreamSynchronize", "cudaEventSynchronize"), "wait"),
        **dict.fromkeys(("cudaMemcpy2D", "cudaMemcpy3D", "cudaMemcpyFromSymbol"), "wait"),
    }

    def __init__(self, process: Process, listener: Listener) -> None:
        super().__init__(process, listener)
        self._launcher = InPlace(process)
        self._variables: dict[tuple[int, str], range] = {}

    def settle(self) -> None:
        self._launcher.settle()

    def replayed(self, stream: int) -> None:
        self._launcher.replayed(stream)

    def _real(self, *first: int | bytearray) -> int:
        """Makes the program's call, with other first arguments."""
        return self.process.call(self._call.real, *first, *self._call.arguments[len(first) :]) & INT

    def _real_after_kernels(self, *first: int) -> int:
        if not self.listener.races_streams:
            self.settle()
        return self._real(*first)

    def allocate(self, result: int, size: int, *, is_managed: bool = False) -> int:
        if not size or not result or size >= 2**48:
            return PASS_ON
        if status := self._real(start := bytearray(8), size + 2 * GUARD_BYTES):
            return status
        address = int.from_bytes(start, "little") + GUARD_BYTES
        self._launcher.fill(address - GUARD_BYTES, size + 2 * GUARD_BYTES, self.listener.fill)
        self.allocations[address] = Allocation(address, size, is_managed)
        self.process.pack("Q", result, address)
        return SUCCESS

    def allocate_managed(self, result: int, size: int) -> int:
        return self.allocate(result, size, is_managed=True)

    def free(self, address: int) -> int:
        if address not in self.allocations:
            return PASS_ON
        self.settle()
        del self.allocations[address]
        return self._real(address - GUARD_BYTES)

    def reset(self) -> int:
        self.settle()
        self._launcher, self._variables, self.allocations = InPlace(self.process), {}, {}
        return PASS_ON

    def wait(self) -> int:
        if not (status := self._real_after_kernels()):
            self.listener.synchronised(self)
        return status

    def replay(self, graph: int, stream: int) -> int:
        if not (status := self._real()):
            self.replayed(self.stream(stream))
        return status

    def add_node(self, node: int, graph: int, before: int, count: int, parameters: int) -> int:
        return self.hand_out(0, *self.process.unpack("Q", parameters))

    def hand_out(self, result: int, stub: int) -> int:
        """The project's own kernel would then run where the variant's should."""
        if (symbol := self.symbol(stub)) and self.listener.is_mutated(*symbol):
            raise DeviceError(
                f"mutkern cannot follow {pointers.short_name(symbol[1])} through {self._call.name}"
            )
        return PASS_ON

    def _overruns(self, address: int, size: int) -> bool:
        """CUDA would refuse that, but takes the guard bands for a part of the allocation."""
        allocation = self.allocation_at(address)
        return bool(allocation and address + size > allocation.address + allocation.size)

    def fill(self, address: int, value: int, size: int) -> int:
        return INVALID_VALUE if self._overruns(address, size) else PASS_ON

    def copy(self, target: int, source: int, size: int) -> int:
        return self._copy(target, source, size, None)

    def copy_on_stream(self, target: int, source: int, size: int, kind: int, stream: int) -> int:
        stream = self.stream(stream)
        if self.listener.races_streams or self._launcher.is_capturing(stream):
            return PASS_ON
        return self._copy(target, source, size, stream)

    def _copy(self, target: int, source: int, size: int, stream: int | None) -> int:
        if self._overruns(target, size) or self._overruns(source, size):
            return INVALID_VALUE
        to, of = self.allocation_at(target), self.allocation_at(source)
        if status := self._real_after_kernels():
            return status
        if of and not to and not self._launcher.is_on_device(target):
            if stream is not None:
                self._launcher.wait_for(stream)
            self.listener.downloaded(self, of, source, target, size)
        elif to and not of and not self._launcher.is_on_device(source):
            self.listener.uploaded(self, to, target, source, size)
        return SUCCESS

    def has_stray_writes(self, allocations: list[Allocation]) -> bool:
        clean = bytes([self.listener.fill]) * GUARD_BYTES
        live = [a for a in allocations if self.allocations.get(a.address) is a]
        starts = (start for a in live for start in (a.address - GUARD_BYTES, a.address + a.size))
        return any(self._launcher.download(start, GUARD_BYTES) != clean for start in starts)

    def run(self, launch: NativeLaunch, how: Instructions) -> None:
        with self._launcher.beside_captures():
            self._run(launch, how)

    def _run(self, launch: NativeLaunch, how: Instructions) -> None:
        name, found = pointers.short_name(launch.name), bytearray(_FUNCTION_ATTRIBUTES.size)
        # The limits are those of the project's own kernel, on which it has called cudaFuncSetAttribute.
        if status := self.process.call(self.hook_function(_ATTRIBUTES), found, launch.stub) & INT:
            raise DeviceError(f"CUDA cannot load the project's own {name}: error {status}")
        most_threads, registers, most_shared = _FUNCTION_ATTRIBUTES.unpack(found)
        launch.as_launch([], [])
        if math.prod(launch.block) > most_threads or launch.shared > most_shared:
            raise InvalidLaunch(f"invalid launch of {name}: block {launch.block}, shared {launch.shared}")
        if how.run_options.sanitize and self._run_on_copies(name, launch, how):
            return
        variables = [self._variable(launch, *variable) for variable in launch.kernel.variables]
        owned = [
            range(a.address - GUARD_BYTES, a.address + a.size + GUARD_BYTES)
            for a in self.allocations.values()
        ]
        self._launcher.allow(
            [*owned, *map(_pages_of, self._variables.values())],
            [word for *_, word in pointers.words_in(launch.arguments)],
        )
        is_cooperative = any(launch.attribute(COOPERATIVE) or ())
        configuration = Configuration(
            launch.grid,
            launch.block,
            launch.shared,
            launch.stream,
            launch.attributes,
            registers * is_cooperative,
        )
        arguments = [*launch.arguments, *(variable.start.to_bytes(8, "little") for variable in variables)]
        self._launcher.launch(
            name,
            launch.kernel.ptx,
            configuration,
            arguments,
            how.run_options,
            how.checks_addresses,
            how.scope,
            how.on_end,
        )

    def _variable(self, launch: NativeLaunch, name: str, size: int) -> range:
        if (launch.stub, name) not in self._variables:
            found, symbol = bytearray(8), self.host_variable(launch.stub, name)
            if status := self.process.call(self.hook_function(_SYMBOL_ADDRESS), found, symbol) & INT:
                raise DeviceError(
                    f"CUDA does not know the variable {pointers.demangled(name)}: error {status}"
                )
            address = int.from_bytes(found, "little")
            self._variables[launch.stub, name] = range(address, address + size)
        return self._variables[launch.stub, name]

    def _run_on_copies(self, name: str, launch: NativeLaunch, how: Instructions) -> bool:
        """torch's tensors have no guard bands, so a search for stray accesses runs on copies, if it can."""
        is_plain = not (launch.uses or launch.kernel.variables or launch.attribute(CLUSTER))
        if not (is_plain and isinstance(self.process, ThisProcess)) or self._launcher.is_capturing(
            launch.stream
        ):
            return False
        blocks, used = torch_memory.blocks(), list[range]()
        places: list[list[tuple[int, Pointer]]] = [[] for _ in launch.arguments]
        for position, place, word in pointers.words_in(launch.arguments):
            if block := torch_memory.block_at(blocks, word):
                used += [block] * (block not in used)
                places[position].append((place, Pointer(used.index(block), word - block.start)))
        if not used:
            return False
        arguments = [Structure(data, tuple(own)) for data, own in zip(launch.arguments, places, strict=True)]
        bound = launch.as_launch([*map(torch_memory.as_bytes, used)], arguments)
        self._load(Kernel(name, launch.kernel.ptx, ()))(bound, how.run_options, trace := Trace())
        how.on_end(trace)
        return True

    def refuse(self, launch: NativeLaunch) -> int:
        """An empty grid gives that error, and cannot run."""
        values = [*launch.arguments, b""]
        return (
            self.process.call(self.hook_function(_LAUNCH), launch.stub, 0, 0, 0, 0, values, 0, launch.stream)
            & INT
        )


def _pages_of(variable: range) -> range:
    """A small overrun of a variable does not crash on a GPU."""
    return range(variable.start & -_PAGE_BYTES, round_up(variable.stop, _PAGE_BYTES))


WRAPPED = f"({'|'.join(name for name in GpuRuntime.HANDLERS if name.startswith('cuda'))}){SUFFIX}"
