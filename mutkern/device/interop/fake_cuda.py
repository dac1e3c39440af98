"""Lets code that needs CUDA run in the simulator. torch reports a GPU, but keeps all tensors on the CPU."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mutkern import monkeypatches
from mutkern.device.base import SIMULATED_ARCH, SIMULATED_SHARED_LIMIT
from mutkern.private_api import (
    active_torch_modes,
    default_device_of,
    parse_to_arguments,
    tree_map_only,
    without_torch_modes,
)

# These packages get the real answers. Otherwise they would try to initialise a GPU that does not exist.
_PACKAGES_WITHOUT_FAKE = ("torch", "triton", "numba", "mutkern")
_MEMORY_BYTES = 16 * 2**30
_Generator = torch.Generator
_FLOAT32_UNDER_AUTOCAST = (
    "__pow__ __rpow__ __rdiv__ __rtruediv__ acos asin cosh cosine_similarity cross_entropy cumprod cumsum "
    "dist erfinv exp expm1 group_norm layer_norm log log10 log1p log2 log_softmax logsumexp norm normalize "
    "pow prod reciprocal renorm rsqrt sinh softmax softmin softplus sum tan"
)


class NoOp:
    """A fake stream, event or device context, whose methods do nothing."""

    cuda_stream = ptr = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __enter__(self) -> NoOp:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def _nothing(self, *_: Any, **__: Any) -> None:
        pass

    synchronize = record = wait = wait_stream = wait_event = record_event = use = _nothing

    def elapsed_time(self, other: object) -> float:
        return 1.0


def _sees_fake_cuda(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _PACKAGES_WITHOUT_FAKE


def _storage(tensor: torch.Tensor) -> Any:
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):
        return SimpleNamespace()


def _on_host(tensor: torch.Tensor) -> bool:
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
                fakes = args[0].is_cpu and not _on_host(args[0]) and _sees_fake_cuda(sys._getframe(1))
            return _GETTERS[func] if fakes else func(*args)
        if func in (torch.Tensor.pin_memory, torch.Tensor.record_stream):
            return args[0]
        if func is torch.device or func is parse_to_arguments:
            return func(*args, **kwargs)
        func, args, device_type = _redirect_to_cpu(func, args, kwargs)
        inputs = _tensors((*args, *kwargs.values()))
        is_cast = torch.is_autocast_enabled("cuda") and not all(map(_on_host, inputs))
        result = _autocast(func, args, kwargs) if is_cast else func(*args, **kwargs)
        if device_type is None:
            if all(map(_on_host, inputs)):
                for tensor in _tensors((result,)):
                    _mark_as_host(tensor)
        elif isinstance(result, torch.Tensor) and device_type in ("cpu", "cuda"):
            is_alias = any(_storage(result) is _storage(x) for x in inputs)
            if is_alias and _on_host(result) != (device_type == "cpu"):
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
        return func, args, "cpu" if _on_host(args[1]) else "cuda"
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


def _fake_functions() -> dict[str, Callable[..., Any]]:
    (major, minor), shared_limit = divmod(SIMULATED_ARCH, 10), SIMULATED_SHARED_LIMIT
    properties = SimpleNamespace(
        name="NVIDIA (simulated)",
        major=major,
        minor=minor,
        total_memory=_MEMORY_BYTES,
        multi_processor_count=16,
        warp_size=32,
        max_threads_per_multi_processor=1536,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=shared_limit,
        shared_memory_per_multiprocessor=shared_limit + 1024,
        L2_cache_size=2**25,
    )
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": (major, minor),
        "get_device_name": properties.name,
        "get_device_properties": properties,
        "mem_get_info": (_MEMORY_BYTES, _MEMORY_BYTES),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved"), 0),
        **dict.fromkeys(("init", "set_device", "synchronize", "empty_cache", "reset_peak_memory_stats")),
        **dict.fromkeys(("current_stream", "default_stream", "stream"), NoOp()),
    }
    fakes: dict[str, Callable[..., Any]] = {name: _constant(value) for name, value in answers.items()}
    seed = torch.default_generator.manual_seed
    return fakes | {
        "manual_seed": seed,
        "manual_seed_all": seed,
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "set_rng_state": lambda state, *_: torch.set_rng_state(state),
    }


def _constant(value: object) -> Callable[..., Any]:
    return lambda *_, **__: value


def _choose_by_caller(fake: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that calls `fake` for external code, and `real` for torch and mutkern."""

    def answer(*args: Any, **kwargs: Any) -> Any:
        return (fake if _sees_fake_cuda(sys._getframe(1)) else real)(*args, **kwargs)

    vars(answer).update(vars(real), __name__=real.__name__)
    return answer


@contextlib.contextmanager
def fake_cuda() -> Iterator[None]:
    """A context in which external code sees one GPU, whose properties are those of the simulator."""
    fakes = _fake_functions().items()
    functions = {name: _choose_by_caller(fake, getattr(torch.cuda, name)) for name, fake in fakes}
    classes = {name: type(name, (NoOp,), {}) for name in ("device", "device_of", "Stream", "Event")}
    generator, from_numpy = _GeneratorType("Generator", (), {}), torch.from_numpy
    is_nested = any(isinstance(mode, CudaOnCpu) for mode in active_torch_modes())
    patches = monkeypatches.torch_cuda(functions | classes, generator, lambda a: _mark_as_host(from_numpy(a)))
    with (
        patches,
        monkeypatches.cuda_autocast_without_gpu(),
        contextlib.nullcontext() if is_nested else CudaOnCpu(),
    ):
        yield


def real_or_fake_cuda() -> contextlib.AbstractContextManager[None]:
    """A context that fakes a GPU only if torch has no real one."""
    return contextlib.nullcontext() if torch.cuda.is_available() else fake_cuda()
