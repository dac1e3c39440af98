"""Assembles instrumented PTX for this machine's GPU, and launches it."""

import ctypes
import functools
import math
import random
import weakref
from dataclasses import dataclass, replace
from typing import Any

import torch
from cuda.bindings import driver as cu

from mutkern import cache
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
from mutkern.device.gpu.driver import attribute, checked, identify, ptx_version
from mutkern.device.gpu.memory import Arena
from mutkern.device.gpu.watchdog import ends_within
from mutkern.ptx import instrument, syntax

# In an adversarial schedule each warp waits this much longer than the one before it, at the start of the
# kernel and after each barrier.
_DELAY_STEP_NS = 120_000
_MAX_DELAY_NS = 1_000_000  # the most that nanosleep accepts
# The watchdog is for deadlocks, which take no steps. It allows far more time than the step limit
# does, even on a GPU that many workers share, so that it never fires on a kernel that is only slow.
_WATCHDOG_SECONDS = 6.0
_WATCHDOG_SECONDS_PER_STEP = 2e-7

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


@dataclass(frozen=True)
class _LoadedModule:
    function: Any
    control: Any
    max_threads: int  # in a block. It depends on how many registers the kernel uses


class Gpu:
    """Runs kernels on the first visible GPU, in the CUDA context that torch also uses."""

    is_simulated = False

    def __init__(self) -> None:
        self.arch, _, self._driver_version = identify()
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

    def _activate(self) -> None:
        if self._broken:
            raise KernelCrash("an earlier kernel left the GPU unusable")
        # The primary context is the one that torch and CuPy use, so their tensors can be copied.
        self._context = self._context or checked(cu.cuDevicePrimaryCtxRetain(checked(cu.cuDeviceGet(0))))
        checked(cu.cuCtxSetCurrent(self._context))

    def load(self, kernel: Kernel) -> LoadedKernel:
        build = functools.cache(functools.partial(self._build, syntax.parse(kernel.ptx)))

        def run(launch: Launch, run_options: RunOptions, trace: Trace) -> None:
            self._activate()
            # Address checks would change a race's timing, and on another stream nobody reads their result.
            chosen = build(not (launch.may_race or launch.other_stream))
            if math.prod(launch.block) > chosen.max_threads:  # the checks need extra registers
                chosen = build(False)
            try:
                crash = self._run(chosen, launch, run_options, trace)
            except DeviceError as error:
                self._broken = True
                if (crash := str(error)) not in _GPU_EXCEPTIONS:
                    raise
            if crash:
                raise KernelCrash(f"{kernel.name}: {crash}")

        return run

    def _build(self, parsed: syntax.Module, checks_addresses: bool) -> _LoadedModule:
        try:
            cubin = self._assemble(parsed, checks_addresses)
        except DeviceError:
            if not checks_addresses:
                raise
            cubin = self._assemble(parsed, False)  # the checks may be invalid for some instruction
        module = checked(cu.cuModuleLoadData(cubin))
        function = checked(cu.cuModuleGetFunction(module, parsed.entry.name.encode()))
        control, _ = checked(cu.cuModuleGetGlobal(module, instrument.CONTROL_SYMBOL.encode()))
        key = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        build = _LoadedModule(function, control, checked(cu.cuFuncGetAttribute(key, function)))
        weakref.finalize(build, self._unload, module).atexit = False
        return build

    def _unload(self, module: Any) -> None:
        if not self._broken:  # unloading would wait for a deadlocked kernel
            cu.cuModuleUnload(module)

    def _assemble(self, module: syntax.Module, checks_addresses: bool) -> bytes:
        # The driver refuses a PTX version that is newer than itself, even if it knows every instruction.
        newest = ptx_version(*map(int, self._driver_version.split(".")))
        module = replace(module, version=min(module.version, newest))
        text = instrument.instrument(module, checks_addresses).text.encode()
        key = cache.digest(text.decode(), self.arch, self._driver_version)
        if (cubin := cache.get("cubin", key)) is not None:
            return cubin
        log = bytearray(4096)
        options = [
            cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER,
            cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        ]
        linker = checked(cu.cuLinkCreate(2, options, [log, len(log)]))
        try:
            ptx = cu.CUjitInputType.CU_JIT_INPUT_PTX
            checked(cu.cuLinkAddData(linker, ptx, text + b"\0", len(text) + 1, b"kernel", 0, [], []))
            address, size = checked(cu.cuLinkComplete(linker))
            cubin = ctypes.string_at(int(address), size)
        except DeviceError as error:
            first_line = log.partition(b"\0")[0].decode(errors="replace").partition("\n")[0]
            if "too much shared data" in first_line:
                raise KernelCrash(first_line) from None
            raise DeviceError(f"the driver cannot assemble the kernel: {first_line or error}") from None
        finally:
            cu.cuLinkDestroy(linker)
        cache.put("cubin", key, cubin)
        return cubin

    def _run(self, build: _LoadedModule, launch: Launch, run_options: RunOptions, trace: Trace) -> str | None:
        """Launches the kernel, and returns the crash that its instrumentation caught, if any."""
        function, control, stream = build.function, build.control, launch.other_stream
        shared = self._reserve_shared(function, launch.shared)
        delays = _delays(run_options, launch.warps)
        pack_control = functools.partial(
            instrument.pack_control, run_options.step_limit, run_options.fill, delays
        )
        if stream and run_options.sanitize:
            return None  # the witness search assumes that the stream is busy until the results are read
        if stream and all(buffer.is_cuda for buffer in launch.buffers):
            # Run on the caller's tensors without waiting, so that it races with the caller's work as usual.
            checked(cu.cuMemcpyHtoD(control, bytearray(pack_control(0, 0)), instrument.CONTROL_SIZE))
            _launch_kernel(function, launch, shared, [buffer.data_ptr() for buffer in launch.buffers], stream)
            return None

        # Other launches are ordered with our copies. A race with those would be a false detection.
        if any(buffer.is_cuda for buffer in launch.buffers):
            torch.cuda.synchronize()
        slots = self._arena.slots(len(launch.buffers))
        for slot, buffer in (copies := list(zip(slots, launch.buffers, strict=True))):
            slot.allocate(buffer)
        block = bytearray(pack_control(self._arena.start, max((slot.size for slot in slots), default=0)))
        # Workers time-slice the GPU, and fills and small copies need a time slice, as kernels do. They
        # share the kernel's slice if they are queued last, with no synchronisation in between.
        for slot, buffer in sorted(copies, key=lambda pair: -pair[1].numel()):
            slot.upload(buffer)
        checked(cu.cuMemcpyHtoDAsync(control, block, len(block), 0))
        for slot in slots:
            slot.fill_guards(run_options.fill)
        waves = -(-math.prod(launch.grid) // self._multiprocessors)
        timeout = _WATCHDOG_SECONDS + waves * run_options.step_limit * _WATCHDOG_SECONDS_PER_STEP
        _launch_kernel(function, launch, shared, [slot.address for slot in slots])
        if not ends_within(timeout):
            self._broken = True
            raise KernelHang("deadlock: the kernel neither ends nor reaches its step limit")
        checked(cu.cuMemcpyDtoH(block, control, len(block)))
        steps, hit_limit, crash = instrument.unpack_control(bytes(block))
        if not (hit_limit or crash):
            for slot, buffer in copies:
                slot.download(buffer)
            checked(cu.cuStreamSynchronize(0))
        if crash:
            return crash
        if hit_limit:
            raise StepLimitReached(f"a loop ran past {run_options.step_limit} steps")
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


def _launch_kernel(function: Any, launch: Launch, shared: int, addresses: list[int], stream: int = 0) -> None:
    values = [ctypes.create_string_buffer(data) for data in launch.pack(addresses)]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    (status,) = cu.cuLaunchKernel(
        function, *launch.grid, *launch.block, shared, stream, ctypes.addressof(pointers), 0
    )
    if status.name in ("CUDA_ERROR_INVALID_VALUE", "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        raise KernelCrash(f"the launch was refused: {status.name}")
    checked((status,))


def _delays(run_options: RunOptions, warps: int) -> list[int]:
    """The delay of each warp in nanoseconds, for the schedule."""
    ranks = list(range(warps))
    if run_options.schedule == "ordinary":
        return []
    if run_options.schedule == "reverse":
        ranks.reverse()
    elif run_options.schedule == "shuffled":
        random.Random(run_options.seed).shuffle(ranks)
    return [rank * min(_DELAY_STEP_NS, _MAX_DELAY_NS // warps) for rank in ranks]
