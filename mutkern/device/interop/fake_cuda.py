"""Lets code that needs CUDA run in the simulator. torch reports a GPU, but keeps all tensors on the CPU."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mutkern import monkeypatches
from mutkern.device.base import SIMULATED_ARCH
from mutkern.device.fresh_memory import FreshMemory
from mutkern.device.interop import cuda_dispatch, fake_device, fake_streams
from mutkern.device.interop.not_simulated import missing_on_cpu
from mutkern.patching import choose_by_caller, is_external
from mutkern.private_api import (
    active_torch_modes,
    default_device_of,
    parse_to_arguments,
    tree_map_only,
    triton_detection,
    without_torch_modes,
)

_Generator = torch.Generator
_CLASSES = {name: type(name, (fake_device.NoOp,), {}) for name in ("device", "device_of")}
_CLASSES |= fake_streams.CLASSES | {"CUDAGraph": fake_device.CUDAGraph}
_DEFAULT_GENERATOR = fake_device.PhiloxGenerator()
_FLOAT32_UNDER_AUTOCAST = (
    "__pow__ __rpow__ __rdiv__ __rtruediv__ acos asin cosh cosine_similarity cross_entropy cumprod cumsum "
    "dist erfinv exp expm1 group_norm layer_norm log log10 log1p log2 log_softmax logsumexp norm normalize "
    "pow prod reciprocal renorm rsqrt sinh softmax softmin softplus sum tan"
)


def _storage(tensor: torch.Tensor) -> Any:
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):
        return SimpleNamespace()


def is_on_host(tensor: torch.Tensor) -> bool:
    """Whether the external code takes this tensor to be in host memory.

    Host tensors carry the mark, and not GPU tensors, because gradients are created where no torch mode sees
    them.
    """
    return hasattr(_storage(tensor), "mutkern_on_host")


def _mark_as_host(tensor: torch.Tensor) -> torch.Tensor:
    with without_torch_modes():
        _storage(tensor).mutkern_on_host = True
    return tensor


def _tensors(values: Any) -> list[torch.Tensor]:
    nested = (value if isinstance(value, tuple | list) else (value,) for value in values)
    return [x for items in nested for x in items if isinstance(x, torch.Tensor)]


def _device_type(device: Any) -> str:
    return "cuda" if isinstance(device, int) else torch.device(device).type


_GETTERS: dict[Any, Any] = {
    torch.Tensor.device.__get__: torch.device("cuda", 0),
    torch.Tensor.is_cuda.__get__: True,  # type: ignore[attr-defined]
    torch.Tensor.is_cpu.__get__: False,  # type: ignore[attr-defined]
    torch.Tensor.get_device: 0,
}


class CudaOnCpu(TorchFunctionMode):
    """A torch mode that keeps tensors on the CPU, and tracks which of them the code takes to be CUDA.

    Code with a fallback for CPU tensors must still use it for those.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in _GETTERS:
            with without_torch_modes():
                fakes = args[0].is_cpu and not is_on_host(args[0]) and is_external(sys._getframe(1))
            return _GETTERS[func] if fakes else func(*args)
        if func in (torch.Tensor.pin_memory, torch.Tensor.record_stream):
            return args[0]
        if func is torch.device or func is parse_to_arguments:
            return func(*args, **kwargs)
        func, args, device_type = _redirect_to_cpu(func, args, kwargs)
        inputs = _tensors((*args, *kwargs.values()))
        has_gpu_input = not all(map(is_on_host, inputs))
        is_on_gpu = has_gpu_input if device_type is None else device_type == "cuda"
        is_cast = has_gpu_input and torch.is_autocast_enabled("cuda")
        ours = [mode for mode in active_torch_modes() if isinstance(mode, FreshMemory)]
        try:
            with cuda_dispatch.dispatching(func, is_on_gpu, [*ours, self]):
                result = _autocast(func, args, kwargs) if is_cast else func(*args, **kwargs)
        except RuntimeError as error:
            if is_on_gpu and (missing := missing_on_cpu(error)):
                raise missing from None
            raise
        if device_type is None:
            if not has_gpu_input:
                for tensor in _tensors((result,)):
                    _mark_as_host(tensor)
        elif isinstance(result, torch.Tensor) and device_type in ("cpu", "cuda"):
            is_alias = any(_storage(result) is _storage(x) for x in inputs)
            if is_alias and is_on_host(result) != (device_type == "cpu"):
                result = result.clone()
            return _mark_as_host(result) if device_type == "cpu" else result
        return result


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _autocast(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls the function under the CPU's autocast, which lacks most of CUDA's casts to float32."""
    if getattr(func, "__name__", "") in _FLOAT32_UNDER_AUTOCAST.split():
        args, kwargs = tree_map_only(torch.Tensor, _widened, (args, kwargs))
    with torch.autocast("cpu", torch.get_autocast_dtype("cuda")):
        return func(*args, **kwargs)


def _redirect_to_cpu(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, str | None]:
    """Rewrites a call to use the CPU instead of a GPU. Also returns the device type that it asked for."""
    kwargs.pop("pin_memory", None)
    if func in (torch.Tensor.cuda, torch.Tensor.cpu):
        kwargs.clear()
        return torch.Tensor.cpu, args[:1], "cuda" if func is torch.Tensor.cuda else "cpu"
    if func is torch.Tensor.to and len(args) > 1 and isinstance(args[1], torch.Tensor):
        return func, args, "cpu" if is_on_host(args[1]) else "cuda"
    if func is torch.Tensor.to and len(args) > 1 and isinstance(args[1], str | int | torch.device):
        device_type = _device_type(args[1])
        return func, (args[0], "cpu" if device_type == "cuda" else args[1], *args[2:]), device_type
    device = default_device_of(func) if kwargs.get("device") is None else kwargs["device"]
    if device is None:
        return func, args, None
    device_type = _device_type(device)
    kwargs["device"] = "cpu" if device_type == "cuda" else device
    return func, args, device_type


class _GeneratorType(type(_Generator)):  # type: ignore[misc]
    """The metaclass of the fake `torch.Generator`, which makes a CPU generator for any device."""

    def __call__(cls, device: Any = "cpu") -> torch.Generator:
        return _Generator()

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _Generator)


@contextlib.contextmanager
def fake_cuda(capability: int = SIMULATED_ARCH) -> Iterator[None]:
    """A context in which external code sees one GPU of this compute capability."""
    functions: dict[ModuleType, fake_device.Functions] = {
        torch.cuda: fake_device.cuda_functions(capability) | fake_streams.FUNCTIONS,
        torch.cuda.nvtx: fake_device.nvtx_functions(),
        torch.accelerator: fake_device.accelerator_functions() | fake_streams.ACCELERATOR_FUNCTIONS,
        torch.backends.cuda: {"is_built": lambda: True},
        triton_detection: {"has_triton": lambda: True},
    }
    members: dict[ModuleType, dict[str, Any]] = {
        module: {name: choose_by_caller(fake, vars(module)[name]) for name, fake in fakes.items()}
        for module, fakes in functions.items()
    }
    members[torch.cuda] |= _CLASSES | {"default_generators": (_DEFAULT_GENERATOR,)}
    # A torch mode does not see these two constructors.
    generator, from_numpy = _GeneratorType("Generator", (), {}), torch.from_numpy
    members[torch] = {"Generator": generator, "from_numpy": lambda a: _mark_as_host(from_numpy(a))}
    is_nested = any(isinstance(mode, CudaOnCpu) for mode in active_torch_modes())
    with (
        monkeypatches.torch_members(members),
        monkeypatches.torch_cuda_build(fake_device.CUDA_VERSION),
        monkeypatches.cuda_autocast_without_gpu(),
        cuda_dispatch.noting_registrations(),
        contextlib.nullcontext() if is_nested else CudaOnCpu(),
    ):
        yield


def real_or_fake_cuda() -> contextlib.AbstractContextManager[None]:
    """A context that fakes a GPU only if torch has no real one."""
    return contextlib.nullcontext() if torch.cuda.is_available() else fake_cuda()
