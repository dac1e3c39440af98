"""Runs the kernels that Python code registers with torch for CUDA, although tensors are on the CPU.

That serves custom operators, and libraries that replace torch's own operators.
"""

import contextlib
import functools
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.library import Library
from torch.overrides import TorchFunctionMode

from mutkern import monkeypatches
from mutkern.patching import package_of
from mutkern.private_api import (
    OPERATOR_TYPES,
    DispatchMode,
    active_torch_modes,
    count_dispatch_modes,
    cuda_key_set,
    has_composite_kernel,
    set_active_torch_modes,
)

Kernel = Callable[..., Any]

_GPU_KEYS = ("CUDA", "CompositeExplicitAutograd")  # in the dispatcher's order of preference
_BACKWARD = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
# The functions of mutkern that only pass on a call of the external code.
_FORWARDERS = ("__torch_function__", "__torch_dispatch__", "_autocast")
_impl: Kernel = Library.impl
# By library, and then by operator and dispatch key. Like torch's registrations, they outlast the fake CUDA.
_kernels = weakref.WeakKeyDictionary[Library, dict[tuple[str, str], Kernel]]()


@dataclass(frozen=True)
class _Call:
    """A call of a torch function, during which torch has switched its modes off."""

    is_on_gpu: bool
    modes: list[TorchFunctionMode]


_calls: list[_Call] = []


@contextlib.contextmanager
def dispatching(function: Any, is_on_gpu: bool, modes: list[TorchFunctionMode]) -> Iterator[None]:
    """Surrounds a call of a torch function. A Python kernel that it leads to runs under `modes` again."""
    libraries = [library for library in _kernels if library.m is not None] if is_on_gpu and _kernels else []
    may_be_custom = isinstance(function, OPERATOR_TYPES) or function in _BACKWARD
    is_needed = any(may_be_custom or library.ns == "aten" for library in libraries)
    _calls.append(_Call(is_on_gpu, modes))
    try:
        with _CudaKernels() if is_needed else contextlib.nullcontext():
            yield
    finally:
        _calls.pop()


def noting_registrations() -> monkeypatches.Patch:
    """A context in which the kernels that are registered with torch become known to `dispatching`."""
    return monkeypatches.torch_library_impl(_register)


def _register(
    library: Library, operator: Any, kernel: Kernel, dispatch_key: str = "", **options: Any
) -> None:
    key = dispatch_key or library.dispatch_key or "CompositeImplicitAutograd"
    is_ignored = kernel is torch.library.fallthrough_kernel or (library.ns == "aten" and "CUDA" not in key)
    is_wrapped = key == "CompositeImplicitAutograd" and not is_ignored
    _impl(library, operator, _under_modes(kernel) if is_wrapped else kernel, dispatch_key, **options)
    if is_ignored or key not in (*_GPU_KEYS, "AutogradCUDA"):
        return
    name = (operator if isinstance(operator, str) else operator.name()).rpartition("::")[2]
    name = f"{library.ns}::{name.removesuffix('.default')}"
    kernel = _under_modes(functools.partial(kernel, cuda_key_set()) if options.get("with_keyset") else kernel)
    if key in _GPU_KEYS:
        _kernels.setdefault(library, {})[name, key] = kernel
    # Autograd comes before any dispatch mode, and splits a composite operator that has no kernel for the CPU.
    if key == "AutogradCUDA" or (key == "CUDA" and has_composite_kernel(name)):
        _register_for_autograd(library, name, kernel)


def _register_for_autograd(library: Library, name: str, kernel: Kernel) -> None:
    try:
        on_host = torch.library.get_kernel(name, "AutogradCPU")
    except RuntimeError:  # the operator has not been defined yet
        return

    def choose(keys: Any, *args: Any, **kwargs: Any) -> Any:
        is_on_gpu = _calls and _calls[-1].is_on_gpu and not _is_own_call(sys._getframe(1))
        return kernel(*args, **kwargs) if is_on_gpu else on_host.call_boxed(keys, *args, **kwargs)

    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        _impl(library, name, choose, "AutogradCPU", with_keyset=True, allow_override=True)


def _under_modes(kernel: Kernel) -> Kernel:
    def run(*args: Any, **kwargs: Any) -> Any:
        if not _calls:
            return kernel(*args, **kwargs)
        before = active_torch_modes()
        if _calls[-1].is_on_gpu and "device" in kwargs and kwargs["device"] == torch.device("cpu"):
            kwargs["device"] = torch.device("cuda", 0)
        set_active_torch_modes(before or _calls[-1].modes)
        try:
            return kernel(*args, **kwargs)
        finally:
            set_active_torch_modes(before)

    return run


def _is_own_call(frame: FrameType | None) -> bool:
    """Whether mutkern called the operator. Its copies and fills must never run a library's kernels."""
    while frame and (package_of(frame) == "torch" or frame.f_code.co_name in _FORWARDERS):
        frame = frame.f_back
    return frame is not None and package_of(frame) == "mutkern"


class _CudaKernels(DispatchMode):  # type: ignore[no-untyped-call]
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not torch.Tensor for kind in types):
            # A subclass has its turn first, and that of fake tensors leaves it to their mode.
            return func(*args, **(kwargs or {})) if count_dispatch_modes() else NotImplemented
        kernel = _kernel_of(func.name()) if _calls[-1].is_on_gpu else None
        is_native = kernel is None or (func.namespace == "aten" and _is_own_call(sys._getframe(1)))
        return (func if is_native or kernel is None else kernel)(*args, **(kwargs or {}))


def _kernel_of(name: str) -> Kernel | None:
    newest_first = [kernels for library, kernels in reversed([*_kernels.items()]) if library.m is not None]
    found = (kernels.get((name, key)) for key in _GPU_KEYS for kernels in newest_first)
    return next(filter(None, found), None)
