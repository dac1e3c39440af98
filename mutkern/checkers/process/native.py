"""Connects the launches of a built project's binaries to a trial's variant, events and recorder."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import re
import site
import sys
import traceback
from collections.abc import Callable, Iterator
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from mutkern.audit import arrays
from mutkern.audit.checker import Task
from mutkern.audit.events import NO_TEST, CallReturned, CannotJudge, KernelEnded, VariantCalled
from mutkern.checkers.process.copied_answers import CopiedAnswers
from mutkern.checkers.process.events import CudaUsed, NativeKernelUsed, PtxUsed
from mutkern.compile.kernel import CompileError
from mutkern.device.base import KernelCrash, KernelHang, Trace
from mutkern.device.interop import host_memory
from mutkern.device.native import pointers
from mutkern.device.native.on_gpu import GpuRuntime
from mutkern.device.native.runtime import Allocation, Instructions, NativeLaunch, Runtime
from mutkern.device.native.server import Server
from mutkern.device.native.stand_in import StandIn
from mutkern.device.process import Process, ThisProcess
from mutkern.errors import describe
from mutkern.nvcc import variants
from mutkern.nvcc.survey import survey
from mutkern.nvcc.unit import DeviceKernel, Unit, unit_with_image, units_of
from mutkern.patching import is_external, package_of, patched
from mutkern.ptx.syntax import PtxError, Variable

if TYPE_CHECKING:
    from mutkern.checkers.process.runtime import ProcessRuntime

# Such a function is the device's malloc, or lies in another unit.
_OUTSIDE_FUNCTION = re.compile(r"^\.extern \.func (?:\([^)]*\) ?)?(?!vprintf|__assertfail)([\w$]+)", re.M)


class NativeLaunches:
    """It is the `Listener` of each process's runtime."""

    def __init__(self, owner: ProcessRuntime) -> None:
        assert owner.trial.build is not None
        self._owner, self._trial, self._events = owner, owner.trial, owner.events
        self._build, mutant = owner.trial.build, owner.trial.mutant
        self.device, self.fill = owner.device, owner.trial.run_options.fill
        self.races_streams = bool(mutant and mutant.races_the_recorder)
        self.server = Server(self._new_runtime)
        self.kernel = functools.cache(self._kernel)
        # For each image and kernel, its unit and the functions of the mutated files that it has.
        self._found: dict[tuple[str, str], tuple[Unit, frozenset[str]]] = {}
        self._answers = CopiedAnswers(owner.recorder, owner.trial.run_options.sanitize)
        self._function = ""  # of the mutated files, which is making a launch
        self._allocated: list[list[torch.Tensor]] = []  # by each extension's function that is running

    def _new_runtime(self, process: Process) -> Runtime:
        return (StandIn if self.device.is_simulated else GpuRuntime)(process, self)

    @contextlib.contextmanager
    def in_this_process(self) -> Iterator[None]:
        """A context in which Python imports from the copy, and the project's binaries find mutkern."""
        build, known = self._build, set(sys.path)
        site.addsitedir(str(build.packages))
        added = [entry for entry in sys.path if entry not in known]
        sys.path[:] = [*added, *(str(build.in_copy(Path(e))) if e else e for e in sys.path if e in known)]
        load = ExtensionFileLoader.exec_module

        def load_and_wrap(loader: ExtensionFileLoader, module: ModuleType) -> None:
            load(loader, module)
            if Path(loader.path).resolve().is_relative_to(build.folder):
                for name, function in inspect.getmembers(module, inspect.isbuiltin):
                    setattr(module, name, self._as_call(function))

        with self.server.serving_everywhere(), patched(ExtensionFileLoader, exec_module=load_and_wrap):
            yield

    def _as_call(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A test may call an extension's function itself. What C++ allocates is filled as usual."""

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            def run() -> Any:
                with host_memory.Allocations(self.fill, self.device.is_simulated) as allocations:
                    self._allocated.append(allocations.tensors)
                    try:
                        return function(*args, **kwargs)
                    finally:
                        self._allocated.pop()

            arguments = {f"argument {n}": x for n, x in enumerate(args, 1)} | kwargs
            return self._owner.tracer.call(run, arguments, returns_answer=True)

        return call

    def _kernel(self, image: str, name: str) -> DeviceKernel | None:
        if (unit := unit_with_image(self._build, image, name)) is None or name not in unit.kernel_names:
            return None
        mutant = self._trial.mutant
        program = self._owner.program if mutant and mutant.file.endswith(".py") else self._trial.original
        found = survey(unit, program)
        functions = found.functions_in(name) if found.places else frozenset()
        try:
            kernel = variants.kernel_of(unit, program, mutant, name)
            if outside := _OUTSIDE_FUNCTION.search(kernel.ptx):
                callee = pointers.short_name(outside[1])
                raise PtxError(f"mutkern cannot follow {pointers.short_name(name)} into {callee}")
        except PtxError:
            if functions or self._function or self.device.is_simulated:
                raise
            return None
        self._found[image, name] = unit, functions
        return kernel

    def is_mutated(self, image: str, name: str) -> bool:
        return bool(self.kernel(image, name) and self._found[image, name][1])

    def variable(self, image: str, name: str) -> Variable:
        if (unit := unit_with_image(self._build, image, name)) is None:
            raise PtxError(f"mutkern cannot find the device variable {pointers.demangled(name)}")
        return next(variable for variable in unit.ptx.common.variables if variable.name == name)

    def headers(self) -> str:
        return units_of(self._build)[0].record.environment["INCLUDES"]

    def chosen(self, function: str) -> int:
        self._function = function
        self._reach(function, frozenset({function}))
        return self._build.launch_mutants.get(self._trial.mutant.id, 0) if self._trial.mutant else 0

    def _reach(self, name: str, functions: frozenset[str]) -> None:
        self._events.add(VariantCalled())
        if self._owner.tracer.is_in_call:
            self._owner.reach(name)
        if self._trial.task is Task.TRACE:
            self._events.add(CudaUsed(self._owner.reached or name, name, functions, False))

    def launch(self, runtime: Runtime, launch: NativeLaunch, run: Callable[[Instructions], None]) -> None:
        is_here, tracer = isinstance(runtime.process, ThisProcess), self._owner.tracer
        if is_here and not (tracer.is_in_call or launch.uses):  # a test launches it through other bindings
            tensors = {f"argument {n}": x for n, x in enumerate(self._tensors_of(launch), 1)}
            tracer.call(lambda: self.launch(runtime, launch, run), tensors)
            return
        (unit, functions), name = self._found[launch.image, launch.name], pointers.short_name(launch.name)
        if functions:
            self._function = self._function or name
            self._reach(name, functions)
        if self._trial.task is Task.TRACE:
            self._events.add(NativeKernelUsed(unit.key, launch.name))
            if self.device.is_simulated:
                self._events.add(PtxUsed(launch.kernel.ptx), NO_TEST)
        is_in_call = is_here and tracer.is_in_call
        if self._trial.recording and not is_in_call:
            self._answers.launching(runtime, launch, name if functions else self._function)
        end_launch = self._owner.begin_launch(self._tensors_of(launch)) if is_in_call else None
        scope, (number, run_options) = self._events.scope, self._owner.next_launch(launch.kernel.code)
        traces, warps = [Trace()], launch.warps

        def on_end(trace: Trace) -> None:
            traces.append(trace)
            self._events.add(KernelEnded(number, trace.steps, trace.steps * warps), scope)

        run(Instructions(run_options, number > (self._trial.cleared or {}).get(scope, 0), scope, on_end))
        if end_launch:
            runtime.settle()
            end_launch(launch.kernel.ptx, traces[-1])
        if self._function and not is_in_call:
            self._events.add(CallReturned(self._function))
        self._function = ""

    def _tensors_of(self, launch: NativeLaunch) -> list[torch.Tensor]:
        """The tensors that a launch points to, among those of its callers."""
        if not self._trial.recording:
            return []
        callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        frames = filter(
            is_external, itertools.takewhile(lambda frame: package_of(frame) != "_pytest", callers)
        )
        values = [*self._allocated, *(value for frame in frames for value in [*frame.f_locals.values()])]
        known = {x.data_ptr(): x for value in reversed(values) for _, x in arrays.tensors_in(value, "", 1)}
        return [known[word] for *_, word in pointers.words_in(launch.arguments) if word in known]

    def uploaded(self, runtime: Runtime, allocation: Allocation, address: int, host: int, size: int) -> None:
        if self._trial.recording:
            self._answers.uploaded(runtime, allocation, address, host, size)

    def downloaded(
        self, runtime: Runtime, allocation: Allocation, address: int, host: int, size: int
    ) -> None:
        self._answers.downloaded(runtime, allocation, address, host, size)

    def synchronised(self, runtime: Runtime) -> None:
        self._answers.synchronised(runtime)

    def failed(self, error: BaseException) -> None:
        """Any error but the variant's own is mutkern's, and must not pass for a detection."""
        if isinstance(error, KernelCrash | KernelHang | CompileError):
            self._owner.note_failure(error, self._owner.reached or self._function or None)
        else:
            self._events.add(CannotJudge(describe(error)))
        self._function = ""
