"""What mutkern does with one process's calls of CUDA, on either device."""

from __future__ import annotations

import abc
import functools
import hashlib
import inspect
import math
import re
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol

import torch

from mutkern.compile.kernel import Kernel
from mutkern.device.arguments import bind
from mutkern.device.base import Device, Dim3, InvalidLaunch, KernelCrash, Launch, RunOptions, Trace
from mutkern.device.native import pointers
from mutkern.device.process import OtherProcess, Process, ProcessEnded
from mutkern.nvcc.unit import DeviceKernel
from mutkern.private_api import without_dispatch_modes, without_torch_modes
from mutkern.ptx import syntax

PASS_ON = -1  # the hook then calls CUDA
SUCCESS, INVALID_VALUE, INVALID_CONFIGURATION, ILLEGAL_ADDRESS = 0, 1, 9, 700
INT = 2**32 - 1  # the rest of an int's word may hold anything
SUFFIX = "(?:_v2|_ptsz|_ptds)?"
COOPERATIVE, CLUSTER, DEPENDENT = 2, 4, 6  # ids of launch attributes
ATTRIBUTE = struct.Struct("<I4x3I52x")
_PER_THREAD_STREAM, _IMAGE_HEADER_BYTES = 2, 16


@dataclass(frozen=True)
class Call:
    """One call, as the hook passes it on."""

    name: str
    pid: int
    hook: int  # the address of its table of functions and symbols
    real: int  # the address of CUDA's own function
    arguments: tuple[int, ...]


@dataclass(eq=False)
class Allocation:
    """Memory that the process got from CUDA."""

    address: int
    size: int
    is_managed: bool = False  # the host uses it without a copy


@dataclass(frozen=True)
class Use:
    """A pointer among a launch's arguments."""

    allocation: Allocation
    address: int
    dtype: torch.dtype | None
    is_read_only: bool


@dataclass
class NativeLaunch:
    """A launch as the host code made it, with the kernel that is to run."""

    image: str  # its digest
    name: str  # mangled
    stub: int
    kernel: DeviceKernel
    grid: Dim3
    block: Dim3
    shared: int
    stream: int
    attributes: list[bytes]
    arguments: list[bytes]
    uses: list[Use] = field(default_factory=list)

    @property
    def warps(self) -> int:
        """Of all its blocks."""
        return math.prod(self.grid) * -(-math.prod(self.block) // 32)

    def as_launch(self, buffers: list[torch.Tensor], arguments: list[Any]) -> Launch:
        """Raises InvalidLaunch for a grid or a block that CUDA would refuse."""
        empty = bind(Kernel(pointers.short_name(self.name), "", ()), self.grid, self.block, self.shared, ())
        return replace(empty, buffers=buffers, arguments=arguments)

    def attribute(self, id: int) -> tuple[int, ...] | None:
        found = (ATTRIBUTE.unpack(attribute) for attribute in self.attributes)
        return next((values[1:] for values in found if values[0] == id), None)


@dataclass(frozen=True)
class Instructions:
    """How one launch is to run."""

    run_options: RunOptions
    checks_addresses: bool
    scope: str
    on_end: Callable[[Trace], None]  # on a GPU, it is called when mutkern next waits for the kernel


class Listener(Protocol):
    """The trial that a runtime serves."""

    device: Device
    fill: int
    races_streams: bool  # mutkern must then wait for nothing that the program does not wait for

    def kernel(self, image: str, name: str) -> DeviceKernel | None:
        """The variant's code for a kernel of the image with this digest. Without any, CUDA runs its own."""

    def is_mutated(self, image: str, name: str) -> bool:
        """Whether a kernel has code from the mutated files."""

    def variable(self, image: str, name: str) -> syntax.Variable: ...

    def headers(self) -> str:
        """The compiler's flags for the project's own headers of CUDA."""

    def chosen(self, function: str) -> int:
        """The number of the variant that a function with launch code is to be."""

    def launch(self, runtime: Runtime, launch: NativeLaunch, run: Callable[[Instructions], None]) -> None: ...

    def uploaded(
        self, runtime: Runtime, allocation: Allocation, address: int, host: int, size: int
    ) -> None: ...

    def downloaded(
        self, runtime: Runtime, allocation: Allocation, address: int, host: int, size: int
    ) -> None:
        """The host has got these bytes. It has yet to look at them."""

    def synchronised(self, runtime: Runtime) -> None: ...

    def failed(self, error: BaseException) -> None: ...


@dataclass(frozen=True)
class _Symbol:
    name: int
    image: int


class Runtime(abc.ABC):
    """`HANDLERS` has the method for each function of CUDA. Each takes as many arguments as it needs."""

    HANDLERS: ClassVar[Mapping[str, str]] = {
        "chosen": "chosen",
        "exit": "at_exit",
        "cudaLaunchKernel": "launch_plainly",
        "cudaLaunchCooperativeKernel": "launch_cooperatively",
        "cudaLaunchKernelExC": "launch_with_attributes",
    }

    def __init__(self, process: Process, listener: Listener) -> None:
        self.process, self.listener = process, listener
        self.allocations: dict[int, Allocation] = {}
        self.failure: BaseException | None = None  # after which every call fails, as after a GPU exception
        self._hooks: dict[int, int] = {}  # with the number of symbols that have been read from each
        self._symbols: dict[int, _Symbol] = {}
        self._string = functools.cache(process.string)
        self._image = functools.cache(self._digest_of_image)
        self._load = functools.cache(lambda kernel: listener.device.load(kernel))
        self._call: Call

    def answer(self, call: Call) -> int:
        self._call = call
        self._hooks.setdefault(call.hook, 0)
        name = self.HANDLERS.get(re.sub(f"{SUFFIX}$", "", call.name), "unknown")
        if self.failure and name != "chosen":
            return ILLEGAL_ADDRESS
        try:
            with without_torch_modes(), without_dispatch_modes():
                return int(getattr(self, name)(*call.arguments[: _count_parameters(type(self), name)]))
        except ProcessEnded:
            raise
        except BaseException as error:
            self.failure = error
            self.listener.failed(error)
            # No program would get past a hang, and none must go on without a verdict.
            if isinstance(self.process, OtherProcess) and not isinstance(error, KernelCrash):
                raise ProcessEnded from None  # the hook exits when it loses its connection
            return ILLEGAL_ADDRESS

    def unknown(self) -> int:
        return PASS_ON

    def chosen(self, function: int) -> int:
        return self.listener.chosen(self._string(function))

    def at_exit(self) -> int:
        self.settle()
        return SUCCESS

    def settle(self) -> None:  # noqa: B027
        """Waits for the launches so far, and raises if one has crashed or hung."""

    @abc.abstractmethod
    def has_stray_writes(self, allocations: list[Allocation]) -> bool:
        """Whether a kernel has written into the guard bands of one of these."""

    def allocation_at(self, address: int) -> Allocation | None:
        return next((a for a in self.allocations.values() if 0 <= address - a.address <= a.size), None)

    def stream(self, handle: int) -> int:
        return handle or _PER_THREAD_STREAM * self._call.name.endswith(("_ptsz", "_ptds"))

    def hook_function(self, index: int) -> int:
        """CUDA's own cudaLaunchKernel, cudaFuncGetAttributes or cudaGetSymbolAddress."""
        return self.process.unpack("Q", self._call.hook + 8 * (3 + index))[0]

    def symbol(self, address: int) -> tuple[str, str] | None:
        """The digest of the image that has a kernel or a variable, and its name."""
        if address not in self._symbols:
            self._read_symbols()
        found = self._symbols.get(address)
        return (self._image(found.image), self._string(found.name)) if found else None

    def host_variable(self, stub: int, name: str) -> int:
        """The address by which the host knows a variable of a kernel's image."""
        own = (a for a, symbol in self._symbols.items() if symbol.image == self._symbols[stub].image)
        return next(address for address in own if self._string(self._symbols[address].name) == name)

    def _read_symbols(self) -> None:
        for hook, known in self._hooks.items():
            table, self._hooks[hook] = self.process.unpack("2Q", hook + 48)
            rows = self.process.read(table + 24 * known, 24 * (self._hooks[hook] - known)) if table else b""
            for address, name, image in struct.iter_unpack("<3Q", rows):
                self._symbols.setdefault(address, _Symbol(name, image))

    def _digest_of_image(self, address: int) -> str:
        (size,) = self.process.unpack("Q", address + 8)
        return hashlib.sha256(self.process.read(address, _IMAGE_HEADER_BYTES + size)).hexdigest()

    def launch_plainly(self, *words: int) -> int:
        return self._launch_by_words(words, [])

    def launch_cooperatively(self, *words: int) -> int:
        return self._launch_by_words(words, [ATTRIBUTE.pack(COOPERATIVE, 1, 0, 0)])

    def _launch_by_words(self, words: tuple[int, ...], attributes: list[bytes]) -> int:
        stub, grid_xy, grid_z, block_xy, block_z, arguments, shared, stream, *_ = words
        grid, block = ((xy & INT, xy >> 32, z & INT) for xy, z in ((grid_xy, grid_z), (block_xy, block_z)))
        return self._launch(stub, grid, block, shared, stream, attributes, arguments)

    def launch_with_attributes(self, configuration: int, stub: int, arguments: int) -> int:
        x, y, z, width, height, depth, shared, stream, first, count = self.process.unpack(
            "6I3QI", configuration
        )
        attributes = [self.process.read(first + n * ATTRIBUTE.size, ATTRIBUTE.size) for n in range(count)]
        return self._launch(stub, (x, y, z), (width, height, depth), shared, stream, attributes, arguments)

    def _launch(
        self,
        stub: int,
        grid: Dim3,
        block: Dim3,
        shared: int,
        stream: int,
        attributes: list[bytes],
        values: int,
    ) -> int:
        if not (symbol := self.symbol(stub)) or not (kernel := self.listener.kernel(*symbol)):
            return self.unknown()
        sizes = _parameter_sizes(kernel.ptx)[: -len(kernel.variables) or None]
        addresses = self.process.unpack(f"{len(sizes)}Q", values) if sizes else ()
        arguments = [self.process.read(address, size) for address, size in zip(addresses, sizes, strict=True)]
        launch = NativeLaunch(
            *symbol, stub, kernel, grid, block, shared, self.stream(stream), attributes, arguments
        )
        for position, _, word in pointers.words_in(arguments):
            if allocation := self.allocation_at(word):
                launch.uses.append(
                    Use(allocation, word, *pointers.target_of(launch.name, kernel.ptx, position))
                )
        try:
            self.listener.launch(self, launch, functools.partial(self.run, launch))
        except InvalidLaunch as error:
            self.listener.failed(error)
            return self.refuse(launch)
        return SUCCESS

    @abc.abstractmethod
    def run(self, launch: NativeLaunch, how: Instructions) -> None:
        """Raises InvalidLaunch if CUDA would refuse it."""

    @abc.abstractmethod
    def refuse(self, launch: NativeLaunch) -> int:
        """Makes the error of an invalid launch CUDA's last error, and returns it."""


@functools.cache
def _count_parameters(kind: type[Runtime], method: str) -> int | None:
    code = getattr(kind, method).__code__
    return None if code.co_flags & inspect.CO_VARARGS else code.co_argcount - 1


@functools.cache
def _parameter_sizes(ptx: str) -> list[int]:
    return [parameter.size for parameter in syntax.parse(ptx).entry.parameters]
