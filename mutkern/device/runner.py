"""Runs an implementation's launch code, and sends the kernels it launches to a device."""

from __future__ import annotations

import contextlib
import contextvars
import math
import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mutkern.compile import nvrtc, triton
from mutkern.compile.kernel import Kernel
from mutkern.corpus.program import Program
from mutkern.device.arguments import as_dim3, bind, storage_bytes
from mutkern.device.base import Device, Dim3, LoadedKernel, Manner, StepLimitReached, Trace
from mutkern.errors import MutkernError

# A variant hangs when one of its warps takes more than this many times the steps of the
# original's busiest warp on the same input, and more than the minimum.
HANG_FACTOR = 64
MIN_STEP_LIMIT = 2**22

_UNINITIALISED = (
    torch.empty,
    torch.empty_like,
    torch.empty_strided,
    torch.Tensor.new_empty,
    torch.Tensor.new_empty_strided,
)


@dataclass(frozen=True)
class _Call:
    runner: Runner
    manner: Manner
    trace: Trace


_current: contextvars.ContextVar[_Call] = contextvars.ContextVar("mutkern call")


def launch(
    file: str, kernel: str, grid: int | Sequence[int], block: int | Sequence[int], *args: Any, shared: int = 0
) -> None:
    """Launches a CUDA kernel from an implementation's launch code.

    `file` is a source as it is listed in the `Implementation`, and `kernel` a C++ name such as
    `"scale<float, 4>"`. Pass tensors or None for pointers, numbers for scalars, and for a struct a
    ctypes structure, a NumPy record, or a tuple of integers, which fill `long long` fields.
    `shared` is the dynamic shared memory in bytes.
    """
    call = _current.get(None)
    if call is None:
        raise MutkernError("launch() works only in an implementation that mutkern is running")
    sources = dict(call.runner.program.sources)
    if file not in sources:
        raise MutkernError(f"{file} is not among this implementation's files: {', '.join(sources)}")
    headers = tuple(
        (posixpath.relpath(name, posixpath.dirname(file) or "."), text)
        for name, text in sources.items()
        if name != file and not name.endswith((".py", ".cu"))
    )
    unit = nvrtc.Unit(file, sources[file], kernel, call.runner.device.arch, headers)
    call.runner.launch_cuda(unit, as_dim3("grid", grid), as_dim3("block", block), shared, args)


class Runner:
    """One loaded program. Whatever state its launch code or kernels keep lives and dies with this."""

    def __init__(
        self,
        program: Program,
        device: Device,
        original: Runner | None = None,
        function: Callable[..., Any] | None = None,
    ) -> None:
        self.program, self.device, self.original = program, device, original
        self._function = function
        self._loaded: dict[str, LoadedKernel] = {}
        self._callers_stream = 0

    def load(self) -> Callable[..., Any]:
        """Executes the launch code's module, unless that has been done."""
        self._function = self._function or self.program.load()
        return self._function

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Surrounds a run of calls that belong together, such as those of one check."""
        yield

    def __call__(self, inputs: Sequence[Any], manner: Manner) -> tuple[Any, Trace]:
        """What the launch code returned, and what the instruments saw."""
        self._callers_stream = current_stream()
        return self._call_within_limit(inputs, manner)

    def _call_within_limit(self, inputs: Sequence[Any], manner: Manner) -> tuple[Any, Trace]:
        if self.original is None:
            return self._call(inputs, manner)
        try:
            return self._call(inputs, replace(manner, step_limit=MIN_STEP_LIMIT))
        except StepLimitReached:
            # Few calls get here, so the original's cost is measured only now.
            limit = HANG_FACTOR * self.original(inputs, Manner())[1].steps
            if limit <= MIN_STEP_LIMIT:
                raise
        return self._call(inputs, replace(manner, step_limit=limit))

    def _call(self, inputs: Sequence[Any], manner: Manner) -> tuple[Any, Trace]:
        call = _Call(self, manner, Trace())
        token = _current.set(call)
        try:
            with triton.routed(self.device.arch, self.device.shared_limit, self._launch_triton):
                function = self.load()
                with _beneath_other_modes(_FreshMemory(manner.fill)):
                    return function(*inputs), call.trace
        finally:
            _current.reset(token)

    def launch_cuda(
        self, unit: nvrtc.Unit, grid: Dim3, block: Dim3, shared: int, args: Sequence[Any]
    ) -> None:
        self.launch_compiled(nvrtc.compile_unit(unit), grid, block, shared, args)

    def _launch_triton(self, kernel: Kernel, grid: Dim3, threads: int, shared: int, args: list[Any]) -> None:
        self.launch_compiled(kernel, grid, (threads, 1, 1), shared, args)

    def launch_compiled(
        self, kernel: Kernel, grid: Dim3, block: Dim3, shared: int, args: Sequence[Any]
    ) -> None:
        call = _current.get()
        with torch._C.DisableTorchFunction():
            bound = bind(kernel, grid, block, shared, args)
            if (stream := current_stream()) != self._callers_stream:
                bound = replace(bound, foreign_stream=stream)
            call.trace.launches += 1
            if kernel.ptx not in self._loaded:
                self._loaded[kernel.ptx] = self.device.load(kernel)
            self._loaded[kernel.ptx](bound, call.manner, call.trace)
            call.trace.cost += call.trace.steps * math.prod(grid) * -(-math.prod(block) // 32)


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def current_stream() -> int:
    """torch's, without starting its CUDA side."""
    return torch.cuda.current_stream().cuda_stream if torch.cuda.is_initialized() else 0  # type: ignore[no-untyped-call]


class _FreshMemory(TorchFunctionMode):
    """Fills what launch code allocates. Left alone, it could hold an earlier kernel's correct answer."""

    def __init__(self, fill: int) -> None:
        super().__init__()
        self.fill = fill

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _UNINITIALISED and not _torch_fills_memory():
            storage_bytes(result).fill_(self.fill)
        return result


@contextlib.contextmanager
def _beneath_other_modes(mode: TorchFunctionMode) -> Iterator[None]:
    """A checker's own mode then acts after this one, and whatever poison it writes stays."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    for each in (mode, *reversed(modes)):
        torch._C._push_on_torch_function_stack(each)
    try:
        yield
    finally:
        for _ in (mode, *modes):
            torch._C._pop_torch_function_stack()
        for each in reversed(modes):
            torch._C._push_on_torch_function_stack(each)


def _torch_fills_memory() -> bool:
    """In deterministic mode torch writes NaN into new tensors. A checker that asks for that has earned it."""
    return (
        torch.are_deterministic_algorithms_enabled()
        and torch._C._get_deterministic_fill_uninitialized_memory()
    )
