"""What the GPU and the simulator have in common."""

from __future__ import annotations

import errno
import math
import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from mutkern.compile.kernel import NO_ATTRIBUTES, Attributes, Kernel
from mutkern.compile.kernel import Dim3 as Dim3
from mutkern.errors import MachineError, is_disk_full
from mutkern.ptx.syntax import PtxError

if TYPE_CHECKING:
    import torch

    from mutkern.device.tensor_maps import Layout

SIMULATED_ARCH = 89  # sm_89 has fp8, but neither wgmma nor TMA
SIMULATED_MULTIPROCESSORS = 16
GUARD_BYTES = 512 * 1024  # on each side of a tensor. A smaller overrun does not crash, as on a GPU
UNLIMITED = 2**31  # the step limit of an original
_SHARED_ALLOCATION_UNIT = 128


class KernelCrash(RuntimeError):
    """A kernel used an illegal address or trapped, or CUDA would refuse its launch."""


class InvalidLaunch(KernelCrash):
    """A launch whose grid, block or shared memory size CUDA would refuse, so that no kernel ran."""


class KernelHang(BaseException):
    """A kernel deadlocked, or a loop ran past the step limit.

    This is not an Exception, because a real caller could not catch a hang.
    """


class StepLimitReached(KernelHang):
    """A loop ran past the step limit. Unlike a deadlock, it might end under a higher limit."""


class DeviceError(Exception):
    """The device failed for a reason that says nothing about the kernel, such as running out of memory."""


class NotSimulated(DeviceError, NotImplementedError):
    """Code needs something that a GPU has and the simulator lacks."""


class TooLarge(DeviceError):
    """A launch exceeds one of the simulator's limits."""

    seconds = 0.0  # the estimated time of the launch


_NO_MEMORY_OR_GPU = re.compile(
    r"can't allocate memory|out of memory|OutOfMemory|MemoryError|ALLOC_FAILED|bad_alloc"
    # The messages of torch and CuPy for a GPU that is no longer available.
    r"|CUDA error: unknown error|no CUDA-capable device|No CUDA GPUs are available|is/are busy or unavailable"
    r"|uncorrectable ECC|CUDA driver initialization failed|cudaError(Unknown|NoDevice)"
    r"|CUDA_ERROR_(UNKNOWN|NO_DEVICE)"
)
_TIMEOUT_OR_DISK_FULL = re.compile(r"TimeoutError|TimeoutExpired|No space left on device")
_TIMEOUTS = (TimeoutError, subprocess.TimeoutExpired)
_INFRASTRUCTURE_ERRORS = (DeviceError, PtxError, MemoryError, MachineError, *_TIMEOUTS)


def cannot_judge(error: BaseException) -> bool:
    """Whether an error was caused by mutkern or the machine. Such an error never counts against a kernel."""
    chain: list[BaseException] = [error]
    for link in chain:
        # torch raises a plain RuntimeError when the host runs out of memory.
        if isinstance(link, _INFRASTRUCTURE_ERRORS) or _NO_MEMORY_OR_GPU.search(str(link)[:4000]):
            return True
        if "OutOfMemory" in type(link).__name__ or is_disk_full(link):
            return True
        if isinstance(link, OSError) and link.errno in (errno.ENOMEM, errno.EAGAIN):
            return True
        # A checker may wrap such an error in its own. The DeviceError behind a GPU exception is not one.
        if not isinstance(link, KernelCrash | KernelHang):
            chain += [cause for cause in (link.__cause__, link.__context__) if cause and cause not in chain]
    return False


def cannot_judge_from(last_line: str) -> bool:
    """Whether the last line that a failed program printed shows a failure of the machine."""
    return bool(_NO_MEMORY_OR_GPU.search(last_line) or _TIMEOUT_OR_DISK_FULL.search(last_line))


@dataclass(frozen=True)
class RunOptions:
    """How kernels are run. A checker gets the defaults: zeros in fresh memory, and the ordinary schedule."""

    sanitize: bool = False  # poison fresh memory and guard bands, and record stray accesses
    schedule: str = "ordinary"
    seed: int = 0
    step_limit: int = UNLIMITED
    poison: int = 0xFF
    any_order: bool = False  # the kernel has no races, so the device may use the fastest order of warps
    tracks_streams: bool = False  # set `Trace.unjoined`
    skips_kernels: bool = False  # launches are bound and counted, but not run

    @property
    def fill(self) -> int:
        """The byte that fresh memory, shared memory and guard bands hold."""
        return self.poison if self.sanitize else 0


@dataclass
class Trace:
    """What the device observed during one call of the launch code."""

    steps: int = 0  # the largest number that one warp took
    launches: int = 0
    cost: int = 0  # an upper bound on the steps of all warps together
    stray_write: bool = False  # into a tensor's guard band
    stray_access: bool = False  # any other access out of bounds; only the simulator sees these
    unjoined: bool = False  # work on another stream or thread was not waited for; needs `tracks_streams`


@dataclass(frozen=True)
class Pointer:
    """A pointer argument, as an index into `Launch.buffers` and an offset in bytes."""

    buffer: int
    offset: int


@dataclass(frozen=True)
class Structure:
    """An argument with pointers among its bytes."""

    data: bytes
    pointers: tuple[tuple[int, Pointer], ...]  # each with its place in `data`


@dataclass(frozen=True)
class MappedTensor:
    """A tensor map. It can be encoded only once the address of its buffer is known."""

    start: Pointer
    layout: Layout


Argument = bytes | Pointer | Structure | MappedTensor


@dataclass(frozen=True)
class Launch:
    """One launch of a kernel, in the form that both devices take."""

    grid: Dim3
    block: Dim3
    shared: int
    buffers: list[torch.Tensor]  # each storage that an argument points into, as bytes
    arguments: list[Argument]
    other_stream: int = 0  # the handle of a CUDA stream, if the launch is not on the caller's
    may_race: bool = False
    attributes: Attributes = NO_ATTRIBUTES

    @property
    def warps(self) -> int:
        """The number of warps in each block."""
        return round_up(math.prod(self.block), 32) // 32

    @property
    def needs_sm90(self) -> bool:
        has_maps = any(isinstance(argument, MappedTensor) for argument in self.arguments)
        return has_maps or math.prod(self.attributes.cluster or ()) > 1

    def pack(self, addresses: list[int]) -> list[bytes]:
        """The bytes of each argument, given the device address of each buffer."""
        return [_packed(argument, addresses) for argument in self.arguments]


def _packed(argument: Argument, addresses: list[int]) -> bytes:
    if isinstance(argument, Pointer):
        return (addresses[argument.buffer] + argument.offset).to_bytes(8, "little")
    if isinstance(argument, MappedTensor):
        try:
            return argument.layout.encode(addresses[argument.start.buffer] + argument.start.offset)
        except ValueError as error:
            raise InvalidLaunch(f"invalid tensor map: {error}") from None
    if isinstance(argument, Structure):
        data = bytearray(argument.data)
        for place, pointer in argument.pointers:
            data[place : place + 8] = _packed(pointer, addresses)
        return bytes(data)
    return argument


LoadedKernel = Callable[[Launch, RunOptions, Trace], None]


class Device(Protocol):
    """A GPU or the simulator.

    For each launch it copies the buffers into private memory between guard bands, runs the kernel, and copies
    the buffers back.
    """

    arch: int  # that kernels are compiled for
    capability: int  # that it reports to a library
    shared_limit: int
    is_simulated: bool

    def is_broken(self) -> bool:
        """Whether a GPU exception or a deadlock has made the CUDA context unusable.

        The process must then be replaced.
        """

    def load(self, kernel: Kernel) -> LoadedKernel: ...

    def release(self) -> None:
        """Frees the memory that it keeps for the next launch's copies."""


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def allocated_shared_bytes(requested: int, limit: int) -> int:
    """The shared memory that a GPU allocates for a block. Raises KernelCrash if that exceeds the limit."""
    if (total := round_up(requested, _SHARED_ALLOCATION_UNIT)) > limit:
        raise KernelCrash(f"{total} bytes of shared memory exceed the limit of {limit}")
    return total


def guard_before(buffer: torch.Tensor) -> int:
    """The size of the guard band before a buffer's copy.

    The copy keeps the buffer's alignment modulo 16, because Triton specialises kernels on it.
    """
    return GUARD_BYTES + buffer.data_ptr() % 16
