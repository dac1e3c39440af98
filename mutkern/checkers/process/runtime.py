"""Surrounds the user's code in a checker's process with the mutated text, the device and the recorder."""

import collections
import contextlib
import functools
import math
import os
import re
import types
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from triton.runtime.jit import JITFunction

from mutkern import monkeypatches
from mutkern.audit.checker import Task, Trial
from mutkern.audit.events import (
    NO_TEST,
    CallReturned,
    CannotJudge,
    EventWriter,
    FileUsed,
    KernelEnded,
    KernelLaunched,
    VariantCalled,
    VariantFailed,
)
from mutkern.audit.recorder import RecordedCall, Recorder
from mutkern.checkers.isolation import reseed
from mutkern.checkers.process import probes
from mutkern.checkers.process.base import EVENTS_FILE
from mutkern.checkers.process.deferred import DeferredLaunches
from mutkern.checkers.process.events import (
    CompileIgnored,
    CudaUsed,
    FileLoaded,
    LineRun,
    PtxUsed,
    TritonUsed,
    TuningChosen,
)
from mutkern.checkers.process.import_cache import cached_imports
from mutkern.checkers.process.native import NativeLaunches
from mutkern.checkers.process.project import Project
from mutkern.checkers.process.tool_settings import set_up_tools
from mutkern.checkers.process.tracer import Tracer
from mutkern.checkers.process.triton_helpers import with_helpers
from mutkern.checkers.used_files import UsedFiles
from mutkern.compile import autotune, nvrtc, triton
from mutkern.compile.kernel import NO_ATTRIBUTES, Attributes, Kernel
from mutkern.corpus.overlay import overlaid
from mutkern.corpus.program import Program
from mutkern.device import Target, open_device
from mutkern.device.arguments import bind
from mutkern.device.base import (
    Device,
    Dim3,
    InvalidLaunch,
    KernelCrash,
    KernelHang,
    RunOptions,
    Trace,
    cannot_judge,
)
from mutkern.device.fresh_memory import FreshMemory, beneath_other_modes
from mutkern.device.gpu.driver import has_started
from mutkern.device.gpu.machine import Gpu
from mutkern.device.gpu.torch_memory import is_capturing
from mutkern.device.interop.fake_cuda import CudaOnCpu
from mutkern.device.interop.fake_device import nvidia_smi_folder
from mutkern.device.interop.intercept import intercept_launches
from mutkern.device.interop.not_simulated import explained, stored_address
from mutkern.device.runner import Runner
from mutkern.errors import describe
from mutkern.model import Rejection
from mutkern.mutate.cuda_parts import functions_used
from mutkern.private_api import TORCH_OPERATOR_CALLS, active_torch_modes, without_torch_modes
from mutkern.ptx.extract import fingerprint


class ProcessRuntime(Runner):
    """Runs `program` for one trial, and reports what happens as events.

    On a GPU, a library's kernels that use nothing from a mutated file are left to Triton itself.
    `subject_files` are files that the checker may use without depending on them.
    """

    def __init__(
        self, trial: Trial, program: Program, folder: Path, subject_files: Collection[Path] = ()
    ) -> None:
        super().__init__(program, cast(Device, _OpenedOnUse(trial.target)))
        self.trial, self.folder, self.project = trial, folder, Project(program, trial.build)
        self.events = EventWriter(folder / EVENTS_FILE)
        self._files = {path.resolve(): name for path, name in self.project.names.items()}
        self._subject_files, self._is_tracing = {*subject_files, *self._files}, trial.task is Task.TRACE
        self.reached = ""  # the first function of a mutated file that the current call reached
        on_line = (
            (lambda *place: self.events.add(LineRun(self.reached, *place))) if self._is_tracing else None
        )
        is_narrow = bool(trial.recording and trial.recording.calls_start_in_mutated_files)
        has_python = any(path.suffix == ".py" for path in self._files)
        launchers = trial.recording.launchers if trial.recording else frozenset()
        launchers |= TORCH_OPERATOR_CALLS if trial.build and trial.target.device == "cuda" else set()
        self.tracer = Tracer(self.project, self, on_line, is_narrow and has_python, launchers)
        self.recorder = Recorder(trial.recording, self.events)
        self._recorded: RecordedCall | None = None
        self._launches = collections.Counter[str]()
        self._in_call = contextlib.ExitStack()
        self.native = native = NativeLaunches(self) if trial.build else None
        self.deferred = DeferredLaunches(
            lambda: native.server.own if native else None, self.note_failure, not self.device.is_simulated
        )

    @contextlib.contextmanager
    def set_up(self) -> Iterator[None]:
        """Takes over the process. Not everything is undone afterwards."""
        set_up_tools(self.folder)
        if self.trial.build:
            os.environ.update(self.trial.build_environment(os.environ))
        if self.device.is_simulated:
            # On a machine with a GPU, torch still starts the driver, which makes a cache in the home folder.
            os.environ["CUDA_CACHE_PATH"] = str(self.folder / "driver")
            tools = nvidia_smi_folder(self.device.capability)
            os.environ["PATH"] = f"{tools}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
        probes.report_to(self.events, self.project)
        run, run_options = JITFunction.run, self.trial.run_options
        # A built project gets its mutated kernels as it launches them, and must not build them again.
        texts = {p: text for p, text in self.program.library.items() if p.suffix == ".py" or not self.native}
        with (
            cached_imports(),
            self._noting_files(),
            self.calling(run_options),
            self.routing_triton() if self.device.is_simulated else contextlib.nullcontext(),
            autotune.frozen(
                self.trial.tuning,
                lambda *c: self.events.add(TuningChosen(*c)),
                self._is_timed,
                bool(self.trial.mutant and self.trial.mutant.drops_tuning_reset),
                bool(self.trial.mutant and self.trial.mutant.edits_tuning),
            ),
            monkeypatches.triton_launch(lambda *args, **kwargs: self._run_triton(run, *args, **kwargs)),
            overlaid(self.trial.edited_tests),
            probes.other_draws(self.trial.other_draws)
            if self.trial.other_draws
            else contextlib.nullcontext(),
            self.native.in_this_process() if self.native else contextlib.nullcontext(),
            contextlib.nullcontext() if self.device.is_simulated else self.deferred.following_graphs(),
            overlaid(texts, lambda path: self.events.add(FileLoaded(self._files[path]))),
            monkeypatches.torch_compile(lambda: self.events.add(CompileIgnored())),
            FreshMemory(run_options.fill),
            intercept_launches(self.program, self, bool(self.native)),
            # Otherwise a backward pass runs in a thread that is not traced.
            torch.autograd.set_multithreading_enabled(False),
            self.tracer.tracing(self.trial.task is not Task.COLLECT),
        ):
            self.enter(self.events.scope)
            yield

    @contextlib.contextmanager
    def _noting_files(self) -> Iterator[None]:
        """A library's mutants use the files that the original did, so their trials are spared the cost."""
        used, is_wanted = UsedFiles(Path.cwd()), self._is_tracing or self.trial.context is not None
        with used.watching() if is_wanted else contextlib.nullcontext():
            yield
        for path in used.paths:
            if path not in self._subject_files:
                self.events.add(FileUsed(path))

    def enter(self, scope: str) -> None:
        """Starts a scope. It has the same random state, whatever ran before it."""
        self.events.scope = scope
        try:
            reseed(self.trial.seed + zlib.crc32(scope.encode()))
        except RuntimeError:  # torch cannot seed a GPU after an exception there
            if not self.is_spent():
                raise

    def is_spent(self) -> bool:
        """Tells whether a GPU exception has destroyed the context, so that every later test would fail."""
        if self.deferred.is_deadlocked:
            cast(Gpu, self.device).give_up()
        return not self.device.is_simulated and has_started() and self.device.is_broken()

    def begin(self, arguments: dict[str, Any], frame: types.FrameType | None) -> None:
        # torch turns modes off inside backward() and custom operators.
        if not any(isinstance(mode, FreshMemory) for mode in active_torch_modes()):
            fake_cuda = [CudaOnCpu()] if self.device.is_simulated else []
            self._in_call.enter_context(beneath_other_modes(FreshMemory(self.fill), *fake_cuda))
        self._in_call.enter_context(self.busy_streams())
        with self._unobtrusively():
            self._recorded = None if self._is_capturing else self.recorder.begin(arguments, frame)

    @property
    def _is_capturing(self) -> bool:
        """Whether launches go into a graph. Nothing has run then, and a copy would end the capture."""
        return not self.device.is_simulated and is_capturing()

    def reach(self, name: str, frame: types.FrameType | None = None) -> None:
        self.events.add(VariantCalled())
        self.reached = self.reached or name
        if self._is_tracing:
            for event in self.tracer.describe_arrival(frame):
                self.events.add(event, NO_TEST)
        if self._recorded is not None and not self._recorded.function:
            with self._unobtrusively():
                self.recorder.reach(self._recorded, name, None if self._is_capturing else frame)

    def end(self, result: Any, error: BaseException | None) -> None:
        call, self._recorded = self._recorded, None
        if self.reached and not (self.trial.mutant and self.trial.mutant.races_the_recorder):
            error = self.deferred.settle() or error
        if error is not None:
            self.note_failure(error)
        elif self.reached:
            self.events.add(CallReturned(self.reached))
        self.reached = ""
        if call is not None and call.function and (error is not None or not self.is_spent()):
            with self._unobtrusively():
                self.recorder.end(call, result, error)
        self._in_call.close()
        if self.deferred.is_deadlocked:  # the test would wait for ever
            self.deferred.raise_failure()

    def imported(self, error: BaseException | None) -> None:
        if error is not None:
            self.note_failure(error, "<import>")
        elif self.trial.mutant and not self.trial.mutant.function:  # its edit has run now
            self.events.add(VariantCalled())

    @contextlib.contextmanager
    def _unobtrusively(self) -> Iterator[None]:
        """An error of the recorder must not reach the test, which would take it for the kernel's."""
        try:
            with self.tracer.tracing(False):
                yield
        except Exception as error:
            if not self.is_spent():
                self.events.add(CannotJudge(f"cannot record a call: {describe(error)}"))

    def cause_of(self, error: BaseException) -> BaseException:
        """The error itself, or one which says that the simulator is to blame for it."""
        return explained(error) if self.device.is_simulated else error

    def note_failure(self, error: BaseException, function: str | None = None) -> None:
        error = self.cause_of(error)
        complaint = triton.compile_error(error)
        message = describe(complaint or error)
        self.events.add(VariantCalled())
        if cannot_judge(error):
            self.events.add(CannotJudge(message))
        elif isinstance(error, KernelHang):
            self.events.add(VariantFailed(Rejection.HANG, message))
        elif (self.events.scope, message) not in self.trial.expected_errors:
            how = Rejection.CRASH if isinstance(error, KernelCrash) else Rejection.EXCEPTION
            has_run = how is Rejection.CRASH and not isinstance(error, InvalidLaunch)
            self.events.add(
                VariantFailed(how, message, None if has_run else function or self.reached or None)
            )

    def _run_triton(self, run: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        def launch() -> Any:
            for file, name in (used := self._functions_used(function)):
                self.events.add(TritonUsed(self.reached, file, name))
            if used:
                self.reach(function.fn.__name__)
            # A varied test may send any kernel out of bounds, and only mutkern's device checks addresses.
            routes_all = self.device.is_simulated or bool(self.trial.context or self.trial.edited_tests)
            is_native = not routes_all and (not used or self._is_tracing)
            end_launch = self.begin_launch([*args, *kwargs.values()]) if is_native else None
            routing = contextlib.nullcontext() if is_native else self.routing_triton()
            with routing, self.tracer.tracing(self._is_tracing):
                compiled = run(function, *args, **kwargs)
            if end_launch and compiled is not None:
                end_launch(compiled.asm["ptx"], Trace())
            return compiled

        return self.tracer.call(launch, dict(zip(function.arg_names, args, strict=False)) | kwargs)

    @functools.cache  # noqa: B019, since a runtime lasts as long as its process
    def _functions_used(self, kernel: Any) -> list[tuple[str, str]]:
        """The functions of mutated files among a kernel and its helpers, each with its file."""
        files = (
            (self._files.get(Path(f.fn.__code__.co_filename).resolve()), f.fn.__name__)
            for f in with_helpers(kernel)
        )
        return [(file, name) for file, name in files if file]

    def _is_timed(self, tuner: Any) -> bool:
        kernel = tuner.fn
        while not isinstance(kernel, JITFunction):
            kernel = kernel.fn
        is_first_run = self._is_tracing and not self.trial.edited_tests
        return is_first_run and not self.device.is_simulated and bool(self._functions_used(kernel))

    def launch_cuda(
        self,
        unit: nvrtc.Unit,
        grid: Dim3,
        block: Dim3,
        shared: int,
        args: Sequence[Any],
        attributes: Attributes = NO_ATTRIBUTES,
    ) -> None:
        if self._is_tracing:
            text = "\n".join((*(header for _, header in unit.headers), unit.source))
            is_whole = any(unit.source in source for _, source in self.program.sources)
            is_generic = re.search(r"template|#\s*if", text) or "-D" in "".join(unit.options)
            functions = frozenset(functions_used(text, unit.name))
            self.events.add(CudaUsed(self.reached, unit.name, functions, is_whole and not is_generic))

        def launch() -> None:
            self.reach(unit.name)
            Runner.launch_cuda(self, unit, grid, block, shared, args, attributes)

        self.tracer.call(launch, {f"argument {n}": getattr(a, "value", a) for n, a in enumerate(args, 1)})

    def launch_compiled(
        self,
        kernel: Kernel,
        grid: Dim3,
        block: Dim3,
        shared: int,
        args: Sequence[Any],
        attributes: Attributes = NO_ATTRIBUTES,
    ) -> None:
        self.events.add(VariantCalled())
        scope, (number, run_options) = self.events.scope, self.next_launch(_fingerprint(kernel.ptx))
        if self._is_capturing:
            with without_torch_modes():
                bound = bind(kernel, grid, block, shared, args, attributes)

            def on_end(trace: Trace) -> None:
                self.events.add(
                    KernelEnded(number, trace.steps, trace.steps * math.prod(grid) * bound.warps), scope
                )

            return self.deferred.capture(kernel, bound, run_options, scope, on_end)
        end_launch = self.begin_launch(args)
        with self.calling(run_options) as trace:
            try:
                super().launch_compiled(kernel, grid, block, shared, args, attributes)
            except BaseException as error:
                # For a mutant, the original has shown that the simulator can run the launch.
                is_doubtful = isinstance(error, KernelCrash) and self.device.is_simulated and self._is_tracing
                unfollowed = stored_address(kernel.name, args) if is_doubtful else None
                self.note_failure(unfollowed or error)  # now, since the library may swallow it
                raise
        self.events.add(KernelEnded(number, trace.steps, trace.cost))
        if self._is_tracing and self.device.is_simulated:
            self.events.add(PtxUsed(kernel.ptx), NO_TEST)
        if end_launch:
            end_launch(kernel.ptx, trace)

    def next_launch(self, code: str) -> tuple[int, RunOptions]:
        """Reports a launch of the code with this fingerprint. Returns its number, and how it is to run."""
        self._launches[scope := self.events.scope] += 1
        number, run_options, limits = self._launches[scope], self.trial.run_options, self.trial.step_limits
        limit = limits.get(scope, max(limits.values(), default=run_options.step_limit))
        self.events.add(KernelLaunched(number, code))
        return number, replace(run_options, seed=run_options.seed + number, step_limit=limit)

    def begin_launch(self, args: Sequence[Any]) -> Callable[[str, Trace], None] | None:
        """Tells the recorder of a launch. Returns a function that tells it of the end."""
        if (call := self._recorded) is None or self._is_capturing:
            return None

        def end_launch(ptx: str, trace: Trace) -> None:
            call.trace.launches += 1
            call.trace.stray_write |= trace.stray_write
            call.trace.stray_access |= trace.stray_access
            with self._unobtrusively():
                on_end(ptx)

        with self._unobtrusively():
            on_end = self.recorder.launch(args)
        return end_launch


class _OpenedOnUse:
    """A device that opens at its first use. A checker may fork, which CUDA forbids once it has started."""

    def __init__(self, target: Target) -> None:
        self._target, self.arch, self.is_simulated = target, target.arch, target.device == "cpu"

    def __getattr__(self, name: str) -> Any:
        return getattr(open_device(self._target), name)


_fingerprint = functools.cache(fingerprint)
