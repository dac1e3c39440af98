"""A fake CuPy for the simulator, which is NumPy under CuPy's names. The real one cannot run without a GPU."""

import functools
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from mutkern.device.base import SIMULATED_ARCH
from mutkern.device.interop.fake_device import NoOp


class ndarray(np.ndarray[Any, Any]):
    """A NumPy array with the extra members of a CuPy array."""

    def get(self, *_: Any, **__: Any) -> Any:
        return np.array(self)

    def set(self, values: Any, *_: Any) -> None:
        self[...] = values

    @property
    def data(self) -> Any:
        return SimpleNamespace(ptr=self.ctypes.data)

    @property
    def device(self) -> Any:
        return _Device()


class _Device(NoOp):
    id = 0
    compute_capability = str(SIMULATED_ARCH)


class _Stream(NoOp):
    null = NoOp()


def _to_fake(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value).view(ndarray)
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return _FakeModule("generator", value, is_random=True)
    return type(value)(map(_to_fake, value)) if type(value) in (tuple, list) else value


def _returning_fakes(function: Callable[..., Any], is_random: bool) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        dtype = kwargs.pop("dtype", None) if is_random else None  # NumPy's samplers take no dtype
        result = _to_fake(function(*args, **kwargs))
        return result if dtype is None else _to_fake(np.asarray(result, dtype))

    return call


class _FakeModule(ModuleType):
    """A module that takes each missing member from `backend`, and returns fake CuPy arrays."""

    def __init__(self, name: str, backend: object, is_random: bool = False, **overrides: Any) -> None:
        super().__init__(name)
        self._backend, self._is_random = backend, is_random
        vars(self).update(overrides, __spec__=ModuleSpec(name, None), __path__=[])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._backend, name):
            raise AttributeError(f"without a GPU, NumPy replaces CuPy, and it has no {self.__name__}.{name}")
        value = getattr(self._backend, name)
        is_function = callable(value) and (self._is_random or not isinstance(value, type))
        return _returning_fakes(value, self._is_random) if is_function else value


def _asarray(values: Any, dtype: Any = None, order: Any = None) -> Any:
    """As in CuPy, an array that is already on the device is shared, and any other is copied."""
    if isinstance(values, torch.Tensor):
        values = _to_fake(values.detach().numpy())
    return _to_fake(np.array(values, dtype, order=order, copy=None if isinstance(values, ndarray) else True))


@functools.cache
def modules() -> dict[str, ModuleType]:
    """The fake CuPy and its submodules, by name."""
    runtime = _FakeModule("cupy.cuda.runtime", None, getDeviceCount=lambda: 1, deviceSynchronize=NoOp)
    streams: dict[str, Any] = {"Stream": _Stream, "ExternalStream": _Stream, "get_current_stream": _Stream}
    parts: dict[str, Any] = {
        "cuda": _FakeModule(
            "cupy.cuda", None, runtime=runtime, Device=_Device, is_available=lambda: True, **streams
        ),
        "random": _FakeModule("cupy.random", np.random, is_random=True),
        **{name: _FakeModule(f"cupy.{name}", getattr(np, name)) for name in ("testing", "linalg", "fft")},
    }
    cupy = _FakeModule("cupy", np, **parts, ndarray=ndarray, asarray=_asarray, from_dlpack=_asarray)
    vars(cupy).update(
        __version__="14.0.0",
        asnumpy=np.array,
        is_available=lambda: True,
        memoize=lambda **_: functools.cache,
        get_array_module=lambda *arrays: cupy if any(isinstance(a, ndarray) for a in arrays) else np,
    )
    return {module.__name__: module for module in (cupy, runtime, *parts.values())}
