"""Launches kernels on this machine's GPU, so that their bad accesses do not reach the hardware."""

import ctypes
import functools
import math
import random
import weakref
from dataclasses import dataclass
from typing import Any

from cuda.bindings import driver as cu

from mutkern.compile.kernel import Kernel
from mutkern.device.base import (
    DeviceError,
    KernelCrash,
    KernelHang,
    Launch,
    LoadedKernel,
    RunOptions,
    StepLimitReached,
    Trace,
    allocated_shared_bytes,
)
from mutkern.device.gpu.driver import attribute, checked, identify
from mutkern.device.gpu.memory import Arena, holds_pointers
from mutkern.device.gpu.modules import AssemblyError, LoadedModule, load_module
from mutkern.device.gpu.watchdog import ends_within
from mutkern.ptx import addresses, instrument, syntax
from mutkern.ptx.hopper.layout import is_guarded

# In an adversarial schedule each warp waits this much longer than the one before it, at the start of the
# kernel and after each barrier.
_DELAY_STEP_NS = 120_000
_MAX_DELAY_NS = 1_000_000  # the most that nanosleep accepts
# The watchdog is for deadlocks, which take no steps. It allows far more time than the step limit
# does, even on a GPU that many workers share, so that it never fires on a kernel that is only slow.
_WATCHDOG_SECONDS = 6.0
_WATCHDOG_SECONDS_PER_STEP = 2e-7
_PORTABLE_CLUSTER = 8

_REFUSALS = {f"CUDA_ERROR_{n}" for n in ("INVALID_VALUE", "LAUNCH_OUT_OF_RESOURCES", "INVALID_CLUSTER_SIZE")}
# The errors that a kernel can cause. Any other error is a failure of the device.
_GPU_EXCEPTIONS = {
    f"CUDA_ERROR_{name}"
    for name in (
        "ILLEGAL_ADDRESS",
        "MISALIGNED_ADDRESS",
        "ILLEGAL_INSTRUCTION",
        "INVALID_ADDRESS_SPACE",
        "INVALID_PC",
        "HARDWARE_STACK_ERROR",
        "LAUNCH_FAILED",
        "ASSERT",
    )
}


@dataclass
class _Builds:
    """The builds of one kernel."""

    parsed: syntax.Module
    uses_other_memory: bool  # than its tensors and variables. The checks must then let any such address pass
    is_guarded: bool  # as a Hopper kernel is. That changes its timing anyway, so it needs no dry run
    loaded: dict[tuple[bool, int], LoadedModule]  # by the last two arguments of `load_module`


class Gpu:
    """Runs kernels on the first visible GPU, in the CUDA context that torch also uses."""

    is_simulated = False

    def __init__(self) -> None:
        self.arch, _, self._driver_version = identify()
        self.capability = self.arch
        self.shared_limit = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self._broken = False
        self._multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self._context: Any = None

    @functools.cached_property
    def _arena(self) -> Arena:
        return Arena()

    def is_broken(self) -> bool:
        # The checker's own kernels share the context. Their crash must not be blamed on the next mutant.
        if not self._broken and checked(cu.cuDevicePrimaryCtxGetState(checked(cu.cuDeviceGet(0))))[1]:
            try:
                self._activate()
                checked(cu.cuCtxSynchronize())
            except DeviceError:
                self._broken = True
        return self._broken

    def give_up(self) -> None:
        """Notes that a kernel which was launched elsewhere is deadlocked."""
        self._broken = True

    def release(self) -> None:
        if "_arena" in vars(self):
            self._activate()
            self._arena.release()

    def _activate(self) -> None:
        if self._broken:
            raise KernelCrash("an earlier kernel left the GPU unusable")
        # The primary context is the one that torch and CuPy use, so their tensors can be copied.
        self._context = self._context or checked(cu.cuDevicePrimaryCtxRetain(checked(cu.cuDeviceGet(0))))
        checked(cu.cuCtxSetCurrent(self._context))

    def load(self, kernel: Kernel) -> LoadedKernel:
        builds = _Builds(
            syntax.parse(kernel.ptx), addresses.uses_other_memory(kernel.ptx), is_guarded(kernel.ptx), {}
        )

        def run(launch: Launch, run_options: RunOptions, trace: Trace) -> None:
            self._activate()
            try:
                crash = self._launch(builds, launch, run_options, trace)
            except AssemblyError:
                raise
            except DeviceError as error:
                self._broken = True
                if (crash := str(error)) not in _GPU_EXCEPTIONS:
                    raise
            if crash:
                raise KernelCrash(f"{kernel.name}: {crash}")

        return run

    def _launch(self, builds: _Builds, launch: Launch, run_options: RunOptions, trace: Trace) -> str | None:
        """Returns the crash that the instrumentation caught, if any.

        Address checks would change a race's timing, and cannot follow a kernel into the caller's own tensors.
        There the checked build has a dry run first, and the unchecked one runs only if that was clean.
        """
        run = functools.partial(self._run_on_copies, launch, run_options, trace)
        is_in_place = bool(launch.other_stream) and all(buffer.is_cuda for buffer in launch.buffers)
        is_dry_run = is_in_place or (launch.may_race and not builds.is_guarded)
        checked_build = self._checked_build(builds, launch)
        builds.uses_other_memory |= len(launch.buffers) >= addresses.WINDOWS
        if not builds.uses_other_memory:
            crash = run(checked_build, False, is_dry_run, launch.other_stream * is_in_place)
            builds.uses_other_memory = crash == instrument.BAD_ADDRESS and holds_pointers(launch, self._arena)
            if not builds.uses_other_memory and (crash or not is_dry_run):
                return crash
        if is_in_place:
            self._start_in_place(self._build(builds, False), launch, run_options)
            return None
        # What a kernel does to other memory cannot be taken back, so such a kernel has no dry run.
        return run(checked_build if builds.uses_other_memory else self._build(builds, False), True)

    def _checked_build(self, builds: _Builds, launch: Launch) -> LoadedModule:
        threads = math.prod(launch.block)
        if threads <= (build := self._build(builds, True)).max_threads:
            return build
        # The checks need more registers. If the block is too large without them too, CUDA must refuse it.
        unchecked = self._build(builds, False)
        return self._build(builds, True, threads) if threads <= unchecked.max_threads else unchecked

    def _build(self, builds: _Builds, checks_addresses: bool, threads: int = 0) -> LoadedModule:
        if (key := (checks_addresses, threads)) not in builds.loaded:
            try:
                build = load_module(builds.parsed, self.arch, self._driver_version, *key)
                weakref.finalize(build, self._unload, build.handle).atexit = False
            except AssemblyError:
                if not checks_addresses:
                    raise
                build = self._build(builds, False)  # the checks may be invalid for some instruction
            builds.loaded[key] = build
        return builds.loaded[key]

    def _unload(self, module: Any) -> None:
        if not self._broken:  # unloading would wait for a deadlocked kernel
            cu.cuModuleUnload(module)

    def _start_in_place(self, build: LoadedModule, launch: Launch, run_options: RunOptions) -> None:
        """Launches on the caller's tensors without waiting, so that it races with their work as usual."""
        block = instrument.pack_control(
            run_options.step_limit, run_options.fill, delays(run_options, launch.warps)
        )
        checked(cu.cuMemcpyHtoDAsync(build.control, bytearray(block), len(block), launch.other_stream))
        shared = self._reserve_shared(build.function, launch.shared)
        pointers = [buffer.data_ptr() for buffer in launch.buffers]
        _launch_kernel(build, launch, shared, pointers, launch.other_stream)

    def _run_on_copies(
        self,
        launch: Launch,
        run_options: RunOptions,
        trace: Trace,
        build: LoadedModule,
        allows_other_memory: bool,
        is_dry_run: bool = False,
        stream: int = 0,
    ) -> str | None:
        """Runs the kernel in the arena, and unless it is a dry run, copies the results back."""
        function, control = build.function, build.control
        shared = self._reserve_shared(function, launch.shared)
        # A race with our copies would be a false detection. A dry run must see what its stream would see.
        if not stream and any(buffer.is_cuda for buffer in launch.buffers):
            checked(cu.cuCtxSynchronize())
        slots = self._arena.slots(len(launch.buffers))
        for slot, buffer in (copies := list(zip(slots, launch.buffers, strict=True))):
            slot.allocate(buffer)
        memory = (
            self._arena.start,
            [slot.size for slot in slots[: addresses.WINDOWS - 1]],
            allows_other_memory,
        )
        waits = delays(run_options, launch.warps)
        block = bytearray(instrument.pack_control(run_options.step_limit, run_options.fill, waits, *memory))
        # Workers time-slice the GPU, and fills and small copies need a time slice, as kernels do. They
        # share the kernel's slice if they are queued last, with no synchronisation in between.
        for slot, buffer in sorted(copies, key=lambda pair: -pair[1].numel()):
            slot.upload(buffer, stream)
        checked(cu.cuMemcpyHtoDAsync(control, block, len(block), stream))
        for slot in slots:
            slot.fill_guards(run_options.fill, stream)
        waves = -(-math.prod(launch.grid) // self._multiprocessors)
        timeout = watchdog_seconds(waves, run_options.step_limit)
        _launch_kernel(build, launch, shared, [slot.address for slot in slots], stream)
        if not ends_within(timeout, stream):
            self._broken = True
            raise KernelHang("deadlock: the kernel neither ends nor reaches its step limit")
        checked(cu.cuMemcpyDtoHAsync(block, control, len(block), stream))
        checked(cu.cuStreamSynchronize(stream))
        steps, hit_limit, crash = instrument.unpack_control(bytes(block))
        if crash:
            return crash
        if hit_limit:
            raise StepLimitReached(f"a loop ran past {run_options.step_limit} steps")
        if is_dry_run:
            return None
        for slot, buffer in copies:
            slot.download(buffer)
        checked(cu.cuStreamSynchronize(0))
        trace.steps = max(trace.steps, steps)
        trace.stray_write |= run_options.sanitize and any(
            slot.guards_changed(run_options.fill) for slot in slots
        )
        return None

    def _reserve_shared(self, function: Any, dynamic: int) -> int:
        """Returns the dynamic shared memory to launch with, and allows the kernel to use that much.

        The request is rounded up to what the GPU allocates anyway, so that the kernel's prologue fills all of
        it.
        """
        keys = cu.CUfunction_attribute
        static = checked(cu.cuFuncGetAttribute(keys.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        size = int(allocated_shared_bytes(static + dynamic, self.shared_limit) - static)
        checked(cu.cuFuncSetAttribute(function, keys.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, size))
        return size


def _launch_kernel(build: LoadedModule, launch: Launch, shared: int, buffers: list[int], stream: int) -> None:
    values = [ctypes.create_string_buffer(data) for data in launch.pack(buffers)]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    # A dependent launch is made as an ordinary one, since the kernel before it has already ended.
    if math.prod(launch.attributes.cluster or ()) > 1:
        status = _launch_in_clusters(build.function, launch, shared, stream, ctypes.addressof(pointers))
    else:
        status = _launch_plainly(build, launch, shared, stream, ctypes.addressof(pointers))
    if status.name in _REFUSALS:
        raise KernelCrash(f"the launch was refused: {status.name}")
    checked((status,))


def _launch_plainly(build: LoadedModule, launch: Launch, shared: int, stream: int, values: int) -> Any:
    arguments = (build.function, *launch.grid, *launch.block, shared, stream, values)
    # `grid.sync()` needs a cooperative launch. In a grid that is too large for one, it traps.
    status = cu.cuLaunchCooperativeKernel(*arguments)[0] if build.may_synchronise_grid else None
    if status is None or status.name == "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE":
        (status,) = cu.cuLaunchKernel(*arguments, 0)
    return status


def _launch_in_clusters(function: Any, launch: Launch, shared: int, stream: int, arguments: int) -> Any:
    cluster, config = cu.CUlaunchAttribute(), cu.CUlaunchConfig()
    cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    size = cluster.value.clusterDim
    size.x, size.y, size.z = launch.attributes.cluster or (1, 1, 1)
    if size.x * size.y * size.z > _PORTABLE_CLUSTER:
        key = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        checked(cu.cuFuncSetAttribute(function, key, 1))
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
    config.sharedMemBytes, config.hStream = shared, cu.CUstream(stream)
    config.attrs, config.numAttrs = [cluster], 1
    return cu.cuLaunchKernelEx(config, function, arguments, 0)[0]


def delays(run_options: RunOptions, warps: int) -> list[int]:
    """The delay of each warp in nanoseconds, for the schedule."""
    ranks = list(range(warps))
    if run_options.schedule == "ordinary":
        return []
    if run_options.schedule == "reverse":
        ranks.reverse()
    elif run_options.schedule == "shuffled":
        random.Random(run_options.seed).shuffle(ranks)
    return [rank * min(_DELAY_STEP_NS, _MAX_DELAY_NS // warps) for rank in ranks]


def watchdog_seconds(waves: int, step_limit: int) -> float:
    return _WATCHDOG_SECONDS + waves * step_limit * _WATCHDOG_SECONDS_PER_STEP
