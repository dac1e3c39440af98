"""A CUDA driver in Python, so that the GPU back end can be tested on a machine without a GPU.

It keeps the rules that the back end depends on: memory must be reserved, mapped and made accessible before
use, work needs a current context, and a GPU exception makes every later call in that context fail. It runs
no PTX. A launch calls `MockDriver.kernel`, which a test sets. tests/test_instruments.py tests the PTX.
"""

import ctypes
import itertools
import re
import struct
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as cu

from mutkern.ptx import instrument

GRANULARITY = 2**21
PRIMARY = "primary context"
# These calls work without a current context, and after a GPU exception.
_NEEDS_NO_CONTEXT = re.compile(r"cu(Init|Driver|Device|Ctx(SetCurrent|Push|Pop|Create|Destroy|GetDevice))")


class CudaError(Exception):
    """Makes the driver call return this error, as in `CudaError("OUT_OF_MEMORY")`."""


@dataclass
class MockLaunch:
    """One call of cuLaunchKernel, as the kernel would see it."""

    driver: "MockDriver"
    module: SimpleNamespace
    grid: tuple
    block: tuple
    shared: int
    stream: int
    arguments: list

    def pointer(self, position):
        return int.from_bytes(self.arguments[position], "little")

    def floats(self, position, count, offset=0):
        return self.driver.memory(self.pointer(position) + 4 * offset, 4 * count).view(np.float32)

    @property
    def control(self):
        """The control block, read at the offsets that the instrumented PTX uses."""
        data = self.driver.memory(self.module.control, instrument.CONTROL_SIZE)
        limit, steps, stopped, fill, *delays, arena = struct.unpack_from("<QQII32IQ", data)
        lowest = struct.unpack_from("<33Q", data, 160)
        return SimpleNamespace(
            limit=limit, steps=steps, stopped=stopped, fill=fill, delays=delays, arena=arena, lowest=lowest
        )

    def report(self, steps, stopped=False):
        """Writes to the control block what the instrumented PTX writes when a thread ends."""
        struct.pack_into("<QI", self.driver.memory(self.module.control + 8, 12), 0, steps, stopped)


class MockDriver:
    def __init__(self):
        # What a test may set.
        self.version = 13000
        self.names = ["Mock H100"]
        self.attributes = {
            "COMPUTE_CAPABILITY_MAJOR": 9,
            "COMPUTE_CAPABILITY_MINOR": 0,
            "MULTIPROCESSOR_COUNT": 4,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 2**16,
        }
        self.free_bytes = {0: 2**30}  # by GPU. One that is not listed has no room for a context
        self.static_shared = 0
        self.max_threads = lambda ptx: 1024
        self.assembler_log = lambda ptx: ""  # any text is an error
        self.kernel = lambda launch: None
        self.kernel_seconds = 0.0
        self.errors = {}  # by function, the error that it returns
        self.gpu_exception = None
        self.other_memory = set()  # addresses that were allocated outside the back end

        self.calls, self.launches, self.assembled, self.modules = [], [], [], []
        self.contexts, self.probe_contexts, self.linkers = [], set(), []
        self.retained = {}
        self.now = self._busy_until = 0.0
        self._reserved, self._mapped, self._accessible, self._handles = [], {}, set(), {}
        self._numbers, self._pinned = itertools.count(1), []

    def install(self, monkeypatch):
        """Replaces every driver function, so that one which the mock lacks cannot reach a real GPU."""
        monkeypatch.setattr(cu, "CUDA_VERSION", 13000)  # of the bindings
        for name in dir(cu):
            if re.match("cu[A-Z]", name):
                monkeypatch.setattr(cu, name, self._entry_point(name))

    def _entry_point(self, name):
        def call(*arguments):
            self.calls.append(name)
            try:
                if name in self.errors:
                    raise CudaError(self.errors[name])
                if not _NEEDS_NO_CONTEXT.match(name):
                    self._require_context()
                result = getattr(self, name)(*arguments)
            except CudaError as error:
                return (getattr(cu.CUresult, f"CUDA_ERROR_{error}"),)
            values = result if isinstance(result, tuple) else () if result is None else (result,)
            return cu.CUresult.CUDA_SUCCESS, *values

        return call

    def _require_context(self):
        if not self.contexts:
            raise CudaError("INVALID_CONTEXT")
        if self.gpu_exception and self.contexts[-1] == (PRIMARY, 0):
            raise CudaError(self.gpu_exception)

    def memory(self, address, size):
        """GPU memory as a writable array."""
        for start, block in self._mapped.items():
            if start in self._accessible and start <= address and address + size <= start + len(block):
                return block[address - start :][:size]
        raise CudaError("ILLEGAL_ADDRESS")

    @property
    def allocated_bytes(self):
        blocks = {id(block): block for block in (*self._handles.values(), *self._mapped.values())}
        return sum(len(block) for block in blocks.values() if len(block) >= GRANULARITY)

    def _anywhere(self, address, size):
        if any(start <= address < end for start, end in self._reserved) or address in self._mapped:
            return self.memory(address, size)
        return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)

    def _allocate(self, size):
        address = 2**57 + next(self._numbers) * 2**12
        self._mapped[address] = np.zeros(size, np.uint8)
        self._accessible.add(address)
        return address

    # The clock. It moves only when the back end sleeps.

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += max(seconds, 1e-3)

    # Devices and contexts

    def cuInit(self, flags):
        pass

    def cuDriverGetVersion(self):
        return self.version

    def cuDeviceGetCount(self):
        return len(self.names)

    def cuDeviceGet(self, ordinal):
        return ordinal

    def cuDeviceGetName(self, size, device):
        return f"{self.names[device]}\0".encode().ljust(size, b"?")

    def cuDeviceGetAttribute(self, key, device):
        return self.attributes[key.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, device):
        if device not in self.free_bytes:
            raise CudaError("OUT_OF_MEMORY")
        self.retained[device] = self.retained.get(device, 0) + 1
        return ((PRIMARY, device),)

    def cuDevicePrimaryCtxRelease(self, device):
        self.retained[device] -= 1

    def cuDevicePrimaryCtxGetState(self, device):
        return 0, int(self.retained.get(device, 0) > 0)

    def cuCtxSetCurrent(self, context):
        self.contexts[-1:] = [context]

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent(self):
        return (self.contexts.pop(),)

    def cuCtxGetDevice(self):
        return 0

    def cuCtxCreate(self, *arguments):
        assert len(arguments) == (3 if cu.CUDA_VERSION >= 13000 else 2)
        self.contexts.append(context := f"context {next(self._numbers)}")
        self.probe_contexts.add(context)
        return context

    def cuCtxDestroy(self, context):
        self.probe_contexts.remove(context)

    def cuCtxSynchronize(self):
        if self.contexts[-1] not in self.probe_contexts:
            self.cuStreamSynchronize(0)

    def cuStreamSynchronize(self, stream):
        assert self.now >= self._busy_until, "this call would block until the kernel ends"

    def cuStreamQuery(self, stream):
        if self.now < self._busy_until:
            raise CudaError("NOT_READY")

    # Memory

    def cuMemGetInfo(self):
        return self.free_bytes[self.contexts[-1][1]], 2**36

    def cuMemGetAllocationGranularity(self, properties, option):
        return GRANULARITY

    def cuMemAddressReserve(self, size, alignment, address, flags):
        start = 2**50 + 2 * size * len(self._reserved)  # above every address of the host
        self._reserved.append((start, start + size))
        return start

    def cuMemCreate(self, size, properties, flags):
        if size % GRANULARITY:
            raise CudaError("INVALID_VALUE")
        if self.allocated_bytes + size > self.free_bytes[0]:
            raise CudaError("OUT_OF_MEMORY")
        self._handles[handle := next(self._numbers)] = np.full(size, 0xA5, np.uint8)
        return handle

    def cuMemMap(self, address, size, offset, handle, flags):
        is_reserved = any(start <= address and address + size <= end for start, end in self._reserved)
        overlaps = any(a < address + size and address < a + len(block) for a, block in self._mapped.items())
        if not is_reserved or overlaps or address % GRANULARITY or size != len(self._handles[handle]):
            raise CudaError("INVALID_VALUE")
        self._mapped[address] = self._handles[handle]

    def cuMemRelease(self, handle):
        del self._handles[handle]

    def cuMemSetAccess(self, address, size, descriptions, count):
        assert len(self._mapped[address]) == size
        self._accessible.add(address)

    def cuMemUnmap(self, address, size):
        assert len(self._mapped.pop(address)) == size
        self._accessible.remove(address)

    def cuMemAlloc(self, size):
        return self._allocate(size)

    def cuMemAllocHost(self, size):
        self._pinned.append(np.zeros(size, np.uint8))
        return self._pinned[-1].ctypes.data

    def cuMemcpyAsync(self, target, source, size, stream):
        self._anywhere(target, size)[:] = self._anywhere(source, size)

    def cuMemcpy(self, target, source, size):
        self.cuStreamSynchronize(0)
        self.cuMemcpyAsync(target, source, size, 0)

    def cuMemcpyHtoDAsync(self, target, source, size, stream=0):
        self.memory(target, size)[:] = np.frombuffer(source, np.uint8, size)

    cuMemcpyHtoD = cuMemcpyHtoDAsync

    def cuMemcpyDtoH(self, target, source, size, stream=0):
        address = target if isinstance(target, int) else np.frombuffer(target, np.uint8).ctypes.data
        self.cuMemcpy(address, source, size)

    cuMemcpyDtoHAsync = cuMemcpyDtoH

    def cuPointerGetAttribute(self, key, address):
        if address not in self.other_memory:
            raise CudaError("INVALID_VALUE")
        return 2

    def cuMemsetD8Async(self, address, value, size, stream):
        self.memory(address, size)[:] = value

    def cuMemsetD32(self, address, value, count):
        self.memory(address, 4 * count).view(np.uint32)[:] = value

    # Modules and launches. The "cubin" of a kernel is its PTX.

    def cuLinkCreate(self, count, options, values):
        registers = dict(zip(options, values, strict=True)).get(cu.CUjit_option.CU_JIT_MAX_REGISTERS)
        self.linkers.append(
            SimpleNamespace(log=values[0], note=f"// {registers} registers" * bool(registers))
        )
        return self.linkers[-1]

    def cuLinkAddData(self, linker, kind, data, size, *rest):
        assert data[size - 1] == 0
        self.assembled.append(ptx := data[: size - 1].decode())
        if log := self.assembler_log(ptx).encode():
            linker.log[: len(log)] = log
            raise CudaError("INVALID_PTX")
        linker.cubin = ctypes.create_string_buffer(cubin := (ptx + linker.note).encode(), len(cubin))

    def cuLinkComplete(self, linker):
        return ctypes.addressof(linker.cubin), len(linker.cubin)

    def cuLinkDestroy(self, linker):
        self.linkers.remove(linker)

    def cuModuleLoadData(self, cubin):
        control = self._allocate(instrument.CONTROL_SIZE)
        self.modules.append(SimpleNamespace(ptx=cubin.decode(), control=control, max_dynamic=48 * 1024))
        return self.modules[-1]

    def cuModuleUnload(self, module):
        self.cuStreamSynchronize(0)
        self.modules.remove(module)

    def cuModuleGetFunction(self, module, name):
        if f".entry {name.decode()}(" not in module.ptx:
            raise CudaError("NOT_FOUND")
        return module

    def cuModuleGetGlobal(self, module, name):
        if f" {name.decode()}[" not in module.ptx:
            raise CudaError("NOT_FOUND")
        return module.control, instrument.CONTROL_SIZE

    def cuFuncGetAttribute(self, key, module):
        values = {
            "MAX_THREADS_PER_BLOCK": self.max_threads(module.ptx),
            "SHARED_SIZE_BYTES": self.static_shared,
        }
        return values[key.name.removeprefix("CU_FUNC_ATTRIBUTE_")]

    def cuFuncSetAttribute(self, module, key, value):
        assert key.name == "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"
        module.max_dynamic = value

    def cuLaunchKernel(self, module, x, y, z, bx, by, bz, shared, stream, arguments, extra):
        if bx * by * bz > self.max_threads(module.ptx):
            raise CudaError("LAUNCH_OUT_OF_RESOURCES")
        if shared > module.max_dynamic:
            raise CudaError("INVALID_VALUE")
        sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", module.ptx)]
        addresses = (ctypes.c_void_p * len(sizes)).from_address(arguments)
        values = list(map(ctypes.string_at, addresses, sizes))
        self.launches.append(
            launch := MockLaunch(self, module, (x, y, z), (bx, by, bz), shared, stream, values)
        )
        self._busy_until = self.now + self.kernel_seconds
        try:
            self.kernel(launch)
        except CudaError as error:  # a launch is asynchronous, so only later calls return the error
            self.gpu_exception = str(error)
