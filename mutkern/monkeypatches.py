"""Every monkeypatch that mutkern applies to torch, Triton and CuPy.

Each function returns a context manager that installs the caller's replacement, and restores the original
when the block ends. tests/test_private_api.py checks that no other module patches these packages.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from types import MethodType, ModuleType
from typing import Any

import torch
from triton.compiler import CompiledKernel
from triton.runtime import Autotuner, JITFunction, driver

from mutkern.patching import is_external, patched
from mutkern.private_api import CUDABackend, torch_bindings, triton_cache

Patch = contextlib.AbstractContextManager[None]


@contextlib.contextmanager
def triton_backend(replacement_driver: object, make_cubin: Callable[..., bytes]) -> Iterator[None]:
    """Replaces Triton's last compilation step, and the driver object that loads and launches its kernels."""
    previous = driver._active  # the public `driver.active` would look for a GPU if no driver is set yet
    driver.set_active(replacement_driver)
    try:
        with patched(CUDABackend, make_cubin=make_cubin):
            yield
    finally:
        driver.set_active(previous)


def triton_installation_key(key: Callable[[], str]) -> Patch:
    """Replaces the function that hashes Triton's own files, for the keys of its cache."""
    return patched(triton_cache, triton_key=key)


def triton_autotuner(run: Callable[..., Any]) -> Patch:
    """Replaces the method that chooses a configuration for an autotuned kernel and launches it.

    That is also done for a subclass with a method of its own.
    """

    def get(tuner: Any, name: str) -> Any:
        return MethodType(run, tuner) if name == "run" else object.__getattribute__(tuner, name)

    return patched(Autotuner, __getattribute__=get)


def triton_launch(run: Callable[..., Any]) -> Patch:
    """Replaces the method that `kernel[grid](...)` calls."""
    return patched(JITFunction, run=run)


def triton_compiled_kernel(initialise: Callable[..., None]) -> Patch:
    """Replaces the constructor of the object that a launch returns."""
    return patched(CompiledKernel, __init__=initialise)


@contextlib.contextmanager
def torch_members(members: Mapping[ModuleType, Mapping[str, Any]]) -> Iterator[None]:
    """Replaces members of torch's modules."""
    with contextlib.ExitStack() as stack:
        for module, replacements in members.items():
            stack.enter_context(patched(module, **replacements))
        yield


def before_synchronize(action: Callable[[], None]) -> Patch:
    """Makes `torch.cuda.synchronize` call `action` first."""
    synchronize = torch.cuda.synchronize

    def act_and_synchronize(*args: Any, **kwargs: Any) -> None:
        action()
        synchronize(*args, **kwargs)

    return patched(torch.cuda, synchronize=act_and_synchronize)


def after_calls(owner: Any, actions: Mapping[str, Callable[..., None]]) -> Patch:
    """Makes each named function of a class or module call an action afterwards, with the same arguments."""

    def followed(function: Callable[..., Any], action: Callable[..., None]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            action(*args, **kwargs)
            return result

        return call

    return patched(owner, **{name: followed(getattr(owner, name), act) for name, act in actions.items()})


def after_device_wait(action: Callable[[], None]) -> Patch:
    """Makes `torch.cuda.synchronize` call `action`, also for code that has imported that function by name."""
    name = "_cuda_synchronize"  # a build for the CPU lacks it
    return after_calls(torch_bindings, {name: action} if hasattr(torch_bindings, name) else {})


@contextlib.contextmanager
def torch_cuda_build(version: str) -> Iterator[None]:
    """Gives torch what only a build for CUDA has: CUDA's version, and the handle of the current stream."""

    def cuda(module: ModuleType) -> str | None:
        real: str | None = vars(module)["cuda"]
        return real or (version if is_external(sys._getframe(1)) else None)

    kind = type(torch.version)
    attribute = property(cuda, lambda module, value: vars(module).update(cuda=value))
    torch.version.__class__ = type("module", (ModuleType,), {"cuda": attribute})
    try:
        with patched(torch_bindings, _cuda_getCurrentRawStream=lambda device: 0):
            yield
    finally:
        torch.version.__class__ = kind


def torch_compile(on_call: Callable[[], None]) -> Patch:
    """Makes `torch.compile` tell of each call."""
    real = torch.compile

    @functools.wraps(real)
    def compile_and_tell(*args: Any, **kwargs: Any) -> Any:
        on_call()
        return real(*args, **kwargs)

    return patched(torch, compile=compile_and_tell)


def torch_library_impl(register: Callable[..., None]) -> Patch:
    """Replaces the method through which Python code registers every kernel with torch's dispatcher."""
    return patched(torch.library.Library, impl=register)


@contextlib.contextmanager
def cuda_autocast_without_gpu() -> Iterator[None]:
    """Lets `torch.autocast("cuda")` switch itself on, and `custom_fwd` cast its inputs, with CPU tensors."""
    module = torch.amp.autocast_mode
    initialise, cast = module.autocast.__init__, module._cast

    def initialise_any(
        self: Any, device_type: str, dtype: Any = None, enabled: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        initialise(self, device_type, dtype, enabled and device_type != "cuda", *args, **kwargs)
        self._enabled = enabled if device_type == "cuda" else self._enabled

    def cast_on_cpu(value: Any, device_type: str, dtype: torch.dtype) -> Any:
        return cast(value, "cpu" if device_type == "cuda" else device_type, dtype)

    with patched(module.autocast, __init__=initialise_any), patched(module, _cast=cast_on_cpu):
        yield


def torch_extension_loaders(load: Callable[..., Any], load_inline: Callable[..., Any]) -> Patch:
    """Replaces the two functions that build a C++ extension."""
    from torch.utils import cpp_extension

    return patched(cpp_extension, load=load, load_inline=load_inline)


def without_importing_extensions() -> Patch:
    """Makes `cpp_extension.load` and `load_inline` build a module without importing it."""
    from torch.utils import cpp_extension

    return patched(cpp_extension, _import_module_from_library=lambda *_: None)


def torch_mutkern_variant(kernel: Callable[..., Any]) -> Patch:
    """Adds `torch.mutkern_variant`, so that source text which an evaluator executes can call `kernel`."""
    return patched(torch, mutkern_variant=kernel)


@contextlib.contextmanager
def cupy_launches(cupy: Any, members: Mapping[str, Any], data_ptr: Callable[..., int]) -> Iterator[None]:
    """Replaces members of CuPy, and `Tensor.data_ptr`, through which CuPy kernels receive torch tensors."""
    with patched(cupy, **members), patched(torch.Tensor, data_ptr=data_ptr):
        yield


@contextlib.contextmanager
def cupy_modules(modules: Mapping[str, ModuleType]) -> Iterator[None]:
    """Makes `import cupy` and the imports of its submodules give these modules."""
    real = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            sys.modules.pop(name, None)
        sys.modules.update(real)
