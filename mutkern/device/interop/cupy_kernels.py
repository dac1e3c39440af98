"""Routes CuPy's `RawKernel` and `RawModule` to a runner."""

import collections
import contextlib
import ctypes
import functools
import importlib
import importlib.util
import struct
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from mutkern import monkeypatches
from mutkern.compile import nvrtc
from mutkern.device.arguments import as_dim3, is_cupy, storage_bytes
from mutkern.device.interop import fake_cupy
from mutkern.device.interop.launcher import Launcher, as_argument, make_unit
from mutkern.errors import MachineError
from mutkern.private_api import cupy_include_folders, unpatched_data_ptr, without_torch_modes

# The storages whose address the external code has read. The most recent ones are kept alive, because it may
# pass the address of a temporary tensor to a kernel.
_exposed_storages: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
_recent_storages: collections.deque[torch.UntypedStorage] = collections.deque(maxlen=8)


@contextlib.contextmanager
def routed(launcher: Launcher) -> Iterator[None]:
    """A context in which CuPy's kernels go to the launcher, and `cupy.empty` returns filled memory."""
    with contextlib.ExitStack() as stack:
        if launcher.device.is_simulated:
            stack.enter_context(monkeypatches.cupy_modules(fake_cupy.modules()))
        if importlib.util.find_spec("cupy"):
            cupy = importlib.import_module("cupy")
            members = {name: _filling(getattr(cupy, name), launcher) for name in ("empty", "empty_like")}
            members["RawKernel"] = functools.partial(_RawKernel, launcher)
            members["RawModule"] = functools.partial(_RawModule, launcher)
            stack.enter_context(monkeypatches.cupy_launches(cupy, members, _recording_data_ptr))
        yield


def _recording_data_ptr(tensor: torch.Tensor) -> int:
    with without_torch_modes():
        storage = tensor.untyped_storage()
        if not sys._getframe(1).f_globals.get("__name__", "").startswith(("mutkern.", "triton.")):
            _exposed_storages[storage.data_ptr()] = storage
            _recent_storages.append(storage)
        return unpatched_data_ptr(tensor)


def _filling(allocate: Callable[..., Any], launcher: Launcher) -> Callable[..., Any]:
    def empty(*args: Any, **kwargs: Any) -> Any:
        array = allocate(*args, **kwargs)
        array.ravel("K").view(np.uint8).fill(launcher.fill)
        return array

    return empty


class _RawKernel:
    """The replacement for `cupy.RawKernel`."""

    def __init__(
        self, launcher: Launcher, code: str, name: str, options: Sequence[str] = (), *_: Any, **__: Any
    ) -> None:
        self._launcher, self.code, self.name, self.options = launcher, code, name, tuple(options)
        options = (*options, "-ftz=true")  # CuPy adds this option to every compilation
        self._unit = make_unit(code, name, launcher.device.arch, options, cupy_include_folders())

    def compile(self, log_stream: object = None) -> None:
        nvrtc.compile_unit(self._unit)

    def __call__(
        self, grid: Sequence[int], block: Sequence[int], args: Sequence[Any], shared_mem: int = 0, **_: Any
    ) -> None:
        parameters = nvrtc.compile_unit(self._unit).parameters
        if len(args) < len(parameters):
            raise TypeError(f"{self.name} takes {len(parameters)} arguments, but got {len(args)}")
        with without_torch_modes():
            memory = [_memory_of(value) for value in args if _is_device_array(value)]
            memory += map(storage_bytes, [*_exposed_storages.values(), *filter(torch.is_tensor, args)])
            values = [as_argument(p, _as_bytes(v), memory) for p, v in zip(parameters, args, strict=False)]
        shape = as_dim3("grid", grid), as_dim3("block", block)
        self._launcher.launch_cuda(self._unit, *shape, shared_mem or 0, values)


class _RawModule:
    """The replacement for `cupy.RawModule`."""

    def __init__(self, launcher: Launcher, *, code: str | None = None, options: Any = (), **_: Any) -> None:
        if code is None:
            raise MachineError("a RawModule needs its source in code=; a compiled file cannot be audited")
        self._launcher, self.code, self.options = launcher, code, options

    def compile(self, log_stream: object = None) -> None:
        """Does nothing, because each kernel is compiled at its first launch."""

    def get_function(self, name: str) -> _RawKernel:
        return _RawKernel(self._launcher, self.code, name, self.options)

    def get_global(self, name: str) -> Any:
        raise MachineError("RawModule.get_global is not supported: each kernel is loaded by itself")


def _is_device_array(value: object) -> bool:
    return isinstance(value, fake_cupy.ndarray) or is_cupy(value)


def _as_bytes(value: Any) -> bytes:
    """The bytes that CuPy would pass for an argument. CuPy does not look at the kernel's parameters."""
    if value is None or _is_device_array(value) or torch.is_tensor(value):
        value = 0 if value is None else value.data_ptr() if torch.is_tensor(value) else value.data.ptr
    if isinstance(value, np.generic | np.ndarray):
        return value.tobytes()
    if isinstance(value, int):
        return (value % 2**64).to_bytes(8, "little")
    if isinstance(value, float):
        return struct.pack("<d", value)
    raise TypeError(f"a kernel cannot take a {type(value).__name__}")


def _memory_of(array: Any) -> torch.Tensor:
    """A byte tensor over the whole allocation that an array is a view of."""
    while hasattr(array.base, "strides"):
        array = array.base
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    before = -sum(min(0, n) for n in reaches)
    size = sum(map(abs, reaches)) + array.itemsize if array.size else 0
    if isinstance(array, np.ndarray):
        block = (ctypes.c_uint8 * size).from_address(array.ctypes.data - before)
        return torch.from_numpy(np.frombuffer(memoryview(block), np.uint8))
    whole = type(array)((size,), np.uint8, array.data - before)
    return storage_bytes(torch.from_dlpack(whole))  # type: ignore[attr-defined]
