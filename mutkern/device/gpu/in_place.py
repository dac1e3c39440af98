"""Launches instrumented kernels on their caller's own memory and streams, in this process or in another.

Nothing is copied and nothing is waited for, so a launch can be captured into a graph. What the instruments
have caught is read when the caller settles.
"""

import contextlib
import functools
import math
import re
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mutkern.device.base import (
    DeviceError,
    Dim3,
    InvalidLaunch,
    KernelCrash,
    KernelHang,
    RunOptions,
    StepLimitReached,
    Trace,
    allocated_shared_bytes,
    round_up,
)
from mutkern.device.gpu import torch_memory
from mutkern.device.gpu.address_table import ROW_BYTES, TABLE_BYTES, address_table
from mutkern.device.gpu.driver import ptx_version
from mutkern.device.gpu.machine import delays, watchdog_seconds
from mutkern.device.gpu.modules import AssemblyError, registers_for
from mutkern.device.process import Argument, Process, ThisProcess
from mutkern.ptx import instrument, syntax

# The driver's constants.
_NOT_READY, _NON_BLOCKING, _NO_TIMING, _RELAXED_CAPTURE = 600, 1, 2, 2
_REFUSALS = (1, 701, 720, 912)  # an invalid value, too few resources, too large a grid, an invalid cluster
_GPU_EXCEPTIONS = (700, 710, 714, 715, 716, 717, 718, 719)
_JIT_OPTIONS = (5, 6, 0)  # the log, its size, and the most registers
_MOST_THREADS, _STATIC_SHARED, _MOST_DYNAMIC_SHARED, _ANY_CLUSTER_SIZE = 0, 1, 8, 14  # of a function
_MULTIPROCESSORS, _SHARED_LIMIT = 16, 97  # of a device
_MEMORY_TYPE, _HOST_MEMORY = 2, 1

_LOG_BYTES, _OLDEST_TARGET, _MOST_MAPPINGS = 4096, 70, 256
_MAX_ROUND_SECONDS = 0.25  # any more time in one poll is a stall of the driver, and not the kernel's


@dataclass(frozen=True)
class Configuration:
    """What a launch has apart from its kernel and arguments."""

    grid: Dim3
    block: Dim3
    shared: int
    stream: int
    attributes: Sequence[bytes] = ()
    registers: int = 0  # the most that a thread may have, so that a cooperative grid still fits


@dataclass(eq=False)
class _Build:
    """One loaded build of a kernel."""

    name: str
    function: int
    control: int
    most_threads: int
    static_shared: int
    state: object = None  # what its control block was last set for
    step_limit: int = 0
    seconds: float = 0.0  # that the watchdog allows for its launches
    waiting: list[Callable[[Trace], None]] = field(default_factory=list)
    captured: list[tuple[Callable[[Trace], None], float]] = field(default_factory=list)


class InPlace:
    """It uses the context that is current in the process."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._builds: dict[tuple[str, bool, int], _Build] = {}
        self._events: dict[int, int] = {}  # by stream, each after its last launch
        self._legal: set[range] = set()
        self._found: set[range] = set()  # from the pointers of launches that may still run
        self._table = address_table(())

    def _status(self, function: str, *arguments: Argument) -> int:
        return self._process.call(self._process.symbol(function, "libcuda.so.1"), *arguments) & 0xFFFFFFFF

    def _call(self, function: str, *arguments: Argument) -> None:
        if (status := self._status(function, *arguments)) in _GPU_EXCEPTIONS:
            raise KernelCrash(f"CUDA error {status}")
        if status:
            raise DeviceError(f"{function} failed with CUDA error {status}")

    def _get(self, function: str, *arguments: Argument) -> int:
        """Calls a function whose first parameter takes its result."""
        self._call(function, result := bytearray(8), *arguments)
        return int.from_bytes(result, "little")

    @contextlib.contextmanager
    def beside_captures(self) -> Iterator[None]:
        """While a graph is being captured, CUDA forbids most calls unless they are declared harmless."""
        self._call(
            "cuThreadExchangeStreamCaptureMode", mode := bytearray(struct.pack("<i", _RELAXED_CAPTURE))
        )
        try:
            yield
        finally:
            self._status("cuThreadExchangeStreamCaptureMode", mode)

    @functools.cached_property
    def _stream(self) -> int:
        return self._get("cuStreamCreate", _NON_BLOCKING)

    @functools.cached_property
    def _table_address(self) -> int:
        self.fill(address := self._get("cuMemAlloc_v2", TABLE_BYTES), TABLE_BYTES, 0)
        return address

    @functools.cache  # noqa: B019, since it lasts as long as its trial
    def _device(self, attribute: int) -> int:
        return self._get("cuDeviceGetAttribute", attribute, self._get("cuCtxGetDevice"))

    def _transfer(self, function: str, *arguments: Argument) -> None:
        with self.beside_captures():
            self._call(function, *arguments, self._stream)
            self.wait_for(self._stream)

    def fill(self, address: int, size: int, value: int) -> None:
        self._transfer("cuMemsetD8Async", address, value, size)

    def download(self, address: int, size: int) -> bytes:
        self._transfer("cuMemcpyDtoHAsync_v2", host := self._process.stage(bytes(size)), address, size)
        return self._process.read(host, size)

    def wait_for(self, stream: int) -> None:
        self._call("cuStreamSynchronize", stream)

    def is_capturing(self, stream: int) -> bool:
        return not self._status("cuStreamIsCapturing", stream, state := bytearray(4)) and any(state)

    def is_on_device(self, address: int) -> bool:
        is_known = not self._status("cuPointerGetAttribute", kind := bytearray(8), _MEMORY_TYPE, address)
        return is_known and kind[0] != _HOST_MEMORY

    def allow(self, known: Sequence[range], pointers: Sequence[int]) -> None:
        """Makes the known memory legal, and torch's, and whatever CUDA has mapped where the pointers lead."""
        with self.beside_captures():
            legal = {*known, *(torch_memory.segments() if isinstance(self._process, ThisProcess) else ())}
            for pointer in pointers:
                if not any(pointer in span for spans in (legal, self._found) for span in spans):
                    self._found.update(self._mappings_from(pointer))
            if (legal := legal | self._found) == self._legal:
                return
            table = address_table(legal)
            if len(rows := np.flatnonzero((table != self._table).any(axis=1))):
                data = table[rows[0] : rows[-1] + 1].tobytes()
                address = self._table_address + int(rows[0]) * ROW_BYTES
                self._transfer("cuMemcpyHtoDAsync_v2", address, data, len(data))
            self._legal, self._table = legal, table

    def _mappings_from(self, address: int) -> Iterator[range]:
        """A pool maps its memory in pieces, and one array may lie in several."""
        for _ in range(_MOST_MAPPINGS):
            if self._status("cuMemGetAddressRange_v2", base := bytearray(8), size := bytearray(8), address):
                return
            start = int.from_bytes(base, "little")
            yield range(start, address := start + int.from_bytes(size, "little"))

    def launch(
        self,
        name: str,
        ptx: str,
        configuration: Configuration,
        arguments: list[bytes],
        run_options: RunOptions,
        checks_addresses: bool,
        scope: str,
        on_end: Callable[[Trace], None],
    ) -> None:
        """Steps are counted afresh in each `scope`."""
        threads, stream = math.prod(configuration.block), configuration.stream
        build = self._build(name, ptx, checks_addresses, configuration.registers)
        if threads > build.most_threads:  # the instruments need registers too
            build = self._build(name, ptx, checks_addresses, registers_for(threads))
        with self.beside_captures():
            table = self._table_address
        control = instrument.pack_control(
            run_options.step_limit, run_options.fill, delays(run_options, round_up(threads, 32) // 32), table
        )
        if build.state != (control, scope):
            if build.waiting:
                self.settle()
            self._transfer("cuMemcpyHtoDAsync_v2", build.control, control, len(control))
            build.state, build.step_limit = (control, scope), run_options.step_limit
        # The prologue fills all that the GPU allocates.
        shared = allocated_shared_bytes(
            build.static_shared + configuration.shared, self._device(_SHARED_LIMIT)
        )
        attributes = self._process.stage(b"".join(configuration.attributes))
        sizes = (*configuration.grid, *configuration.block, shared - build.static_shared)
        packed = struct.pack("<7I4x2QI4x", *sizes, stream, attributes, len(configuration.attributes))
        if (
            status := self._status("cuLaunchKernelEx", packed, build.function, arguments or 0, 0)
        ) in _REFUSALS:
            raise InvalidLaunch(f"CUDA refused the launch of {name} with error {status}")
        if status:
            raise (KernelCrash if status in _GPU_EXCEPTIONS else DeviceError)(f"{name}: CUDA error {status}")
        waves = -(-math.prod(configuration.grid) // self._device(_MULTIPROCESSORS))
        seconds = watchdog_seconds(waves, run_options.step_limit)
        if self.is_capturing(stream):
            build.captured.append((on_end, seconds))
        else:
            self._expect(build, on_end, seconds)
            self._mark(stream)

    def replayed(self, stream: int) -> None:
        """Notes that a graph has been launched, which may hold any of the captured launches."""
        captured = [(build, *launch) for build in self._builds.values() for launch in build.captured]
        for build, on_end, seconds in captured:
            self._expect(build, on_end, seconds)
        if captured:
            self._mark(stream)

    def _expect(self, build: _Build, on_end: Callable[[Trace], None], seconds: float) -> None:
        build.waiting.append(on_end)
        build.seconds += seconds

    def _mark(self, stream: int) -> None:
        with self.beside_captures():
            if stream not in self._events:
                self._events[stream] = self._get("cuEventCreate", _NO_TIMING)
            self._call("cuEventRecord", self._events[stream], stream)

    def settle(self) -> None:
        """Waits for the launches so far. Raises if one has crashed or hung."""
        if not (builds := [build for build in self._builds.values() if build.waiting]):
            return
        work = [(build, build.waiting, build.seconds) for build in builds]
        for build in builds:
            build.waiting, build.seconds = [], 0.0
        with self.beside_captures():
            self._wait(sum(seconds for *_, seconds in work))
        if not any(build.captured for build in self._builds.values()):
            self._found.clear()
        for build, waiting, _ in work:
            steps, hit_limit, crash = instrument.unpack_control(
                self.download(build.control, instrument.CONTROL_SIZE)
            )
            if crash or hit_limit:
                build.state = None
                ran_past = StepLimitReached(f"{build.name}: a loop ran past {build.step_limit} steps")
                raise KernelCrash(f"{build.name}: {crash}") if crash else ran_past
            for on_end in waiting:
                on_end(Trace(steps=steps))

    def _wait(self, seconds: float) -> None:
        waited = 0.0
        for event in self._events.values():
            began = time.monotonic()
            while self._status("cuEventQuery", event) == _NOT_READY:
                if waited > seconds:
                    raise KernelHang("deadlock: the kernel neither ends nor reaches its step limit")
                time.sleep(min(waited / 8, 0.01))
                waited += min(-began + (began := time.monotonic()), _MAX_ROUND_SECONDS)

    def _build(self, name: str, ptx: str, checks_addresses: bool, registers: int) -> _Build:
        if (key := (ptx, checks_addresses, registers)) not in self._builds:
            with self.beside_captures():
                self._builds[key] = self._load(name, syntax.parse(ptx), checks_addresses, registers)
        return self._builds[key]

    def _load(self, name: str, parsed: syntax.Module, checks_addresses: bool, registers: int) -> _Build:
        newest = ptx_version(*divmod(self._get("cuDriverGetVersion") // 10, 100))
        is_old = int(re.findall(r"\d+", parsed.target)[0]) < _OLDEST_TARGET  # for the instruments
        target = f"sm_{_OLDEST_TARGET}" if is_old else parsed.target
        module = replace(parsed, version=min(parsed.version, newest), target=target)
        text = self._process.stage(f"{instrument.instrument(module, checks_addresses, True).text}\0".encode())
        log, count = self._process.stage(bytes(_LOG_BYTES)), 2 + bool(registers)
        options, values = struct.pack("<3i", *_JIT_OPTIONS), struct.pack("<3Q", log, _LOG_BYTES, registers)
        try:
            handle = self._get("cuModuleLoadDataEx", text, count, options, values)
        except DeviceError as error:
            said = self._process.string(log).partition("\n")[0]
            if "too much shared data" in said:
                raise KernelCrash(said) from None
            raise AssemblyError(f"the driver cannot assemble {name}: {said or error}") from None
        function = self._get("cuModuleGetFunction", handle, f"{parsed.entry.name}\0".encode())
        control = self._get("cuModuleGetGlobal_v2", 0, handle, f"{instrument.CONTROL_SYMBOL}\0".encode())
        most_threads, static = (
            self._get("cuFuncGetAttribute", n, function) for n in (_MOST_THREADS, _STATIC_SHARED)
        )
        self._call("cuFuncSetAttribute", function, _MOST_DYNAMIC_SHARED, self._device(_SHARED_LIMIT) - static)
        self._status("cuFuncSetAttribute", function, _ANY_CLUSTER_SIZE, 1)  # an older GPU has no clusters
        return _Build(name, function, control, most_threads, static)
