"""The simulator as a device: lays out memory for a launch, runs it, and reports how it ended."""

import contextlib
import functools
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mutkern import cache
from mutkern.compile.kernel import Kernel
from mutkern.device.base import (
    GUARD_BYTES,
    SIMULATED_ARCH,
    SIMULATED_MULTIPROCESSORS,
    UNLIMITED,
    InvalidLaunch,
    KernelCrash,
    KernelHang,
    Launch,
    LoadedKernel,
    RunOptions,
    StepLimitReached,
    TooLarge,
    Trace,
    allocated_shared_bytes,
    guard_before,
    round_up,
)
from mutkern.device.capabilities import CAPABILITIES
from mutkern.device.simulator import jit, layout, scheduler
from mutkern.device.simulator.decode import Decoded, decode
from mutkern.ptx.syntax import PtxError
from mutkern.words import duration

Bytes = NDArray[np.uint8]

# The limits of one launch. The steps are those of all warps together, and apply only to an original.
MAX_BYTES, MAX_BLOCKS, MAX_STEPS = 2**32, 2**26, 2**32
_STEPS_PER_SECOND = 3e7
_MAX_LOCAL_BYTES = 2**19  # of a thread, as on a GPU
_MAX_STATIC_SHARED_BYTES, _MAX_CONSTANT_BYTES, _MAX_PARAMETER_BYTES = 48 * 1024, 64 * 1024, 32764
_MAX_CLEAN_BYTES, _MAX_KEPT_BYTES = 2**26, 3 * 2**28  # a worker that grows by 1 GiB is replaced
_MAX_RESIDENT_BLOCKS, _REGISTER_FILE_BYTES = 4, 2**20
_BLOCKS_PER_MULTIPROCESSOR, _WARPS_PER_MULTIPROCESSOR = 24, 48  # on sm_89
_MAX_POLLS = 2**11  # in vain, before a warp is taken to wait for a block that has not started
_FAILURES: dict[int, tuple[type[BaseException], str]] = {
    layout.ILLEGAL_ADDRESS: (KernelCrash, "illegal memory access"),
    layout.MISALIGNED: (KernelCrash, "misaligned address"),
    layout.TRAPPED: (KernelCrash, "trap"),
    layout.ILLEGAL_INSTRUCTION: (KernelCrash, "illegal instruction"),
    layout.BARRIER_DEADLOCK: (KernelHang, "deadlock: too few warps arrive at a barrier"),
    layout.STEP_LIMIT: (StepLimitReached, "a loop ran past the step limit"),
    layout.DEADLOCK: (KernelHang, "deadlock: lanes of one warp wait for each other"),
    layout.SPLIT_EXCHANGE: (
        PtxError,
        "the simulator does not support lanes meeting at different instructions",
    ),
}


class Simulator:
    """Runs kernels on the CPU. docs/devices.md lists what it supports and how it differs from a GPU."""

    is_simulated = True
    timing = scheduler.Timing()

    def __init__(self, arch: int, capability: int | None = None) -> None:
        self.arch, self.capability = arch, capability or arch
        self.shared_limit = CAPABILITIES[self.capability].shared_bytes
        # For each fill byte, a block of memory that holds only that byte. It is reused, because filling
        # the guard bands again would take longer than most launches.
        self._clean: dict[int, Bytes] = {}
        # For large tensors it is quicker to fill the bands than to clean up after the copies. Their block is
        # reused too, because touching new pages takes longer than the copying.
        self._large = _aligned(0)

    def release(self) -> None:
        self._large = _aligned(0)

    def is_broken(self) -> bool:
        return False

    def load(self, kernel: Kernel) -> LoadedKernel:
        compile_scheduler()
        decoded = decode(kernel.ptx)
        return functools.partial(self._run, kernel.name, decoded, np.array(decoded.symbols.module, np.uint8))

    def _run(
        self, name: str, code: Decoded, module: Bytes, launch: Launch, run_options: RunOptions, trace: Trace
    ) -> None:
        """Runs a few blocks at a time. If they wait for the others, it starts again with all at once."""
        _check_limits(name, code, launch)
        order = "forward" if run_options.any_order else run_options.schedule
        blocks, capacity = math.prod(launch.grid), self._capacity(code, launch)
        resident = _resident_blocks(launch, launch.warps * code.register_bytes) if order == "ordinary" else 1
        may_wait = resident < blocks and (blocks <= capacity or code.may_synchronise_grid) and code.polls
        before = module.copy() if may_wait else module
        run = functools.partial(self._run_blocks, name, code, module, launch, run_options, trace)
        if not run(order, resident, _MAX_POLLS if may_wait else math.inf):
            if blocks > capacity:
                raise InvalidLaunch(f"{name}: a cooperative grid has at most {capacity} blocks, not {blocks}")
            module[:] = before
            run("ordinary", blocks, math.inf)

    def _capacity(self, code: Decoded, launch: Launch) -> int:
        """The most blocks that the multiprocessors can hold at once, however few registers they need."""
        by_memory = (self.shared_limit + layout.RESERVED_SHARED_BYTES) // (
            code.symbols.ends["shared"] + launch.shared
        )
        each = min(_BLOCKS_PER_MULTIPROCESSOR, _WARPS_PER_MULTIPROCESSOR // launch.warps, by_memory)
        return SIMULATED_MULTIPROCESSORS * each

    def _run_blocks(
        self,
        name: str,
        code: Decoded,
        module: Bytes,
        launch: Launch,
        run_options: RunOptions,
        trace: Trace,
        order: str,
        resident: int,
        max_polls: float,
    ) -> bool:
        """Returns False, and leaves the buffers unchanged, if a warp polls more than `max_polls` times."""
        warps = launch.warps
        regions = np.zeros((layout.MAX_REGIONS, layout.REGION_COLUMNS), np.int64)
        scratch = self._map_scratch(regions, code, launch.shared, resident, warps)
        global_memory, copies = self._map_buffers(regions, launch.buffers, run_options.fill)
        parameters = _pack_parameters(regions, code, launch)
        _map(regions, layout.PARAMETERS, parameters, 0, len(parameters))
        _map(regions, layout.MODULE, module, 0, len(module))
        registers = (
            _aligned(resident * warps * code.register_bytes).view(np.uint32).reshape(resident, warps, -1)
        )

        shape = (*launch.grid, *launch.block, launch.shared)
        schedule, seed = scheduler.SCHEDULES[order], run_options.seed % 2**32
        is_original = run_options.step_limit >= UNLIMITED
        with _host_keeps_subnormals():
            status, row, steps = self._run_grid(
                code,
                registers,
                regions,
                scratch,
                run_options.fill,
                shape,
                schedule,
                self.timing,
                seed,
                *self._limits(run_options, warps),
                float(max_polls),
                code.names_barriers,
                layout.RESERVED_SHARED_BYTES // 4 if code.uses_reserved_shared else 0,
            )
        if status == layout.WAITS_FOR_BLOCKS:
            return False
        if status == layout.TOO_LONG or (status == layout.STEP_LIMIT and is_original):
            raise _too_long(name, max(steps, MAX_STEPS))
        if status != layout.OK:
            failure, cause = _FAILURES[status]
            raise failure(f"{name}: {cause}, at `{code.statements[min(row, len(code.statements) - 1)]}`")

        trace.steps = max(trace.steps, steps)
        flags = regions[:, layout.FLAGS]
        if run_options.sanitize:
            trace.stray_write |= bool((flags[layout.FIRST_BUFFER :] & layout.STRAY_WRITE).any())
            trace.stray_access |= bool((flags & (layout.STRAY_READ | layout.STRAY_WRITE)).any())
        for buffer, copy, flag in zip(launch.buffers, copies, flags[layout.FIRST_BUFFER :], strict=False):
            if flag & layout.WRITTEN:
                buffer.copy_(copy)
        if len(global_memory) > _MAX_CLEAN_BYTES:
            self._large = global_memory if len(global_memory) <= _MAX_KEPT_BYTES else self._large
        elif not (flags[layout.FIRST_BUFFER :] & layout.STRAY_WRITE).any():
            for copy in copies:
                copy.fill_(run_options.fill)
            self._clean[run_options.fill] = global_memory
        return True

    def _limits(self, run_options: RunOptions, warps: int) -> tuple[int, float]:
        """The most steps of one warp, and of all together."""
        if run_options.step_limit < UNLIMITED:
            return run_options.step_limit, math.inf
        return min(run_options.step_limit, MAX_STEPS // warps), float(MAX_STEPS)

    def _run_grid(self, code: Decoded, registers: Any, regions: Any, *rest: Any) -> tuple[int, int, int]:
        ending: tuple[int, int, int] = scheduler.run_grid(code.table, registers, regions, *rest)
        return ending

    def _map_scratch(
        self, regions: NDArray[np.int64], code: Decoded, dynamic: int, resident: int, warps: int
    ) -> NDArray[np.uint32]:
        """Allocates shared memory, followed by each thread's local memory, for each resident block."""
        used = code.symbols.ends["shared"] + dynamic
        reserved = layout.RESERVED_SHARED_BYTES
        allotted = reserved + allocated_shared_bytes(used - reserved, self.shared_limit)
        frame = code.symbols.ends["local"]
        if frame > _MAX_LOCAL_BYTES:
            raise KernelCrash(f"{frame} bytes of local memory exceed the limit of {_MAX_LOCAL_BYTES}")
        scratch = _aligned(resident * (allotted + 32 * warps * frame))
        _map(regions, layout.SHARED, scratch[:allotted], 0, used)
        regions[layout.SHARED, layout.BEGIN] = 0 if code.uses_reserved_shared else reserved
        _map(regions, layout.LOCAL, scratch[allotted : allotted + frame], 0, frame)
        regions[layout.LOCAL, layout.LANE_STRIDE] = frame
        return scratch.view(np.uint32).reshape(resident, -1)

    def _map_buffers(
        self, regions: NDArray[np.int64], buffers: list[torch.Tensor], fill: int
    ) -> tuple[Bytes, list[torch.Tensor]]:
        """Copies the buffers between guard bands. Returns the whole memory and the copies in it."""
        sizes = [round_up(guard_before(buffer) + buffer.numel() + GUARD_BYTES, 64) for buffer in buffers]
        global_memory, copies = self._memory(sum(sizes), fill), []
        for i, buffer in enumerate(buffers):
            window = global_memory[sum(sizes[:i]) :][: sizes[i]]
            skew = guard_before(buffer) - GUARD_BYTES
            _map(regions, layout.FIRST_BUFFER + i, window, GUARD_BYTES, skew + buffer.numel())
            regions[layout.FIRST_BUFFER + i, layout.BEGIN] = skew
            start, end = guard_before(buffer), guard_before(buffer) + buffer.numel()
            if len(global_memory) > _MAX_CLEAN_BYTES:
                window[:start] = window[end:] = fill
            copies.append(torch.from_numpy(window[start:end]).copy_(buffer))
        return global_memory, copies

    def _memory(self, size: int, fill: int) -> Bytes:
        """Takes a block of at least this size. One of up to `_MAX_CLEAN_BYTES` holds only the fill byte."""
        if (roomy := size * 9 // 8) > _MAX_CLEAN_BYTES:
            memory, self._large = self._large, _aligned(0)
            return memory if len(memory) >= max(size, _MAX_CLEAN_BYTES + 1) else _aligned(roomy)
        if len(memory := self._clean.pop(fill, _aligned(0))) < size:
            memory = _aligned(roomy)
            memory[:] = fill
        return memory


@functools.cache
def compile_scheduler() -> None:
    """Runs an empty kernel, which makes Numba compile the scheduler or load it from its cache.

    Numba must not use its folder at any other time, or the next run would take the folder for damaged.
    """
    idle = decode(".version 8.0\n.target sm_89\n.address_size 64\n.entry idle() { ret; }")
    launch, module = Launch((1, 1, 1), (1, 1, 1), 0, [], []), np.array(idle.symbols.module, np.uint8)
    with cache.checked_folder(jit.CACHE_FOLDER):
        Simulator(SIMULATED_ARCH)._run("idle", idle, module, launch, RunOptions(), Trace())


def _check_limits(name: str, code: Decoded, launch: Launch) -> None:
    _refuse_as_a_gpu(name, code, launch)
    if len(launch.buffers) > layout.MAX_REGIONS - layout.FIRST_BUFFER:
        raise PtxError(f"the simulator does not support {len(launch.buffers)} tensors in one launch")
    if (size := sum(buffer.numel() for buffer in launch.buffers)) > MAX_BYTES:
        raise TooLarge(
            f"{name} gets {size / 2**30:.1f} GiB of tensors; the simulator takes {MAX_BYTES >> 30} GiB"
        )
    if (blocks := math.prod(launch.grid)) > MAX_BLOCKS:
        raise _too_long(name, blocks * launch.warps * len(code.table))


def _refuse_as_a_gpu(name: str, code: Decoded, launch: Launch) -> None:
    if (static := code.symbols.static_shared_bytes) > _MAX_STATIC_SHARED_BYTES:
        raise KernelCrash(f"{name} has {static} bytes of static shared memory, over the limit of 48 KiB")
    if (constant := code.symbols.constant_bytes) > _MAX_CONSTANT_BYTES:
        raise KernelCrash(f"{name} has {constant} bytes of constant memory, over the limit of 64 KiB")
    if (size := code.symbols.ends["param"]) > _MAX_PARAMETER_BYTES:
        raise KernelCrash(f"{name} has {size} bytes of parameters, over the limit of {_MAX_PARAMETER_BYTES}")
    if code.max_block and math.prod(launch.block) > (bound := math.prod(code.max_block)):
        raise InvalidLaunch(f"{name}: the block {launch.block} exceeds the launch bound of {bound} threads")
    if code.required_block and launch.block != code.required_block:
        raise InvalidLaunch(f"{name} requires the block {code.required_block}, not {launch.block}")


def _too_long(name: str, steps: int) -> TooLarge:
    seconds = steps / _STEPS_PER_SECOND
    error = TooLarge(f"one launch of {name} would take the simulator {duration(seconds)} or more")
    error.seconds = seconds
    return error


def _resident_blocks(launch: Launch, register_bytes: int) -> int:
    """The number of blocks that run at the same time.

    As on a GPU, it is lower for a kernel with many registers. Here they would overflow the CPU's cache.
    """
    return min(math.prod(launch.grid), _MAX_RESIDENT_BLOCKS, max(1, _REGISTER_FILE_BYTES // register_bytes))


def _map(regions: NDArray[np.int64], region: int, memory: Bytes, origin: int, end: int) -> None:
    """Makes all of `memory` reachable, with offset 0 at `origin`."""
    row = regions[region]
    row[layout.HOST] = memory.ctypes.data + origin
    row[layout.LOW], row[layout.HIGH], row[layout.END] = -origin, len(memory) - origin, end


def _pack_parameters(regions: NDArray[np.int64], code: Decoded, launch: Launch) -> Bytes:
    buffers = range(layout.FIRST_BUFFER, layout.FIRST_BUFFER + len(launch.buffers))
    values = launch.pack([(i << layout.REGION_BITS) + int(regions[i, layout.BEGIN]) for i in buffers])
    places = code.symbols.parameters
    if [len(value) for value in values] != [place.stop - place.start for place in places]:
        raise PtxError("the arguments do not have the sizes of the PTX parameters")
    with_barrier = layout.GRID_BARRIER + layout.GRID_BARRIER_BYTES
    block = np.zeros(with_barrier if code.may_synchronise_grid else code.symbols.ends["param"], np.uint8)
    for value, place in zip(values, places, strict=True):
        block[place] = np.frombuffer(value, np.uint8)
    return block


def _aligned(size: int) -> Bytes:
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]


@contextlib.contextmanager
def _host_keeps_subnormals() -> Iterator[None]:
    """Turns off the CPU's flush-to-zero mode, which a checker may have turned on."""
    flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(False)
    try:
        yield
    finally:
        torch.set_flush_denormal(flushing)
