"""Runs an implementation's launch code, and sends the kernels it launches to a device."""

from __future__ import annotations

import contextlib
import functools
import math
import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from mutkern import monkeypatches
from mutkern.compile import autotune, nvrtc, triton
from mutkern.compile.kernel import NO_ATTRIBUTES, Attributes, Kernel
from mutkern.corpus.calling import as_tuple as as_tuple
from mutkern.corpus.forms import Form
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import SCHEDULES
from mutkern.device import choose, open_device, unjoined
from mutkern.device.arguments import as_dim3, bind
from mutkern.device.base import Device, Dim3, LoadedKernel, NotSimulated, RunOptions, StepLimitReached, Trace
from mutkern.device.fresh_memory import FreshMemory, beneath_other_modes
from mutkern.device.interop.intercept import load_external
from mutkern.errors import MutkernError
from mutkern.private_api import without_torch_modes

# A variant hangs when one of its warps takes more than this many times the steps of the
# original's busiest warp on the same input, and more than the minimum.
HANG_FACTOR = 64
MIN_STEP_LIMIT = 2**22


def step_limit(original_steps: int) -> int:
    """The number of steps after which a variant counts as hung, given the original's `Trace.steps`."""
    return max(MIN_STEP_LIMIT, HANG_FACTOR * original_steps)


@dataclass(frozen=True)
class _ActiveCall:
    runner: Runner
    run_options: RunOptions
    trace: Trace


_active_calls: list[_ActiveCall] = []  # not a context variable, because autograd and tests use threads


def launch(
    file: str,
    kernel: str,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    *args: Any,
    shared: int = 0,
    cluster: int | Sequence[int] | None = None,
    dependent: bool = False,
) -> None:
    """Launches a CUDA kernel from an implementation's launch code.

    `file` is a source as it is listed in the `Implementation`, and `kernel` a C++ name such as
    `"scale<float, 4>"`. Pass tensors or None for pointers, numbers for scalars, and for a struct a
    ctypes structure, a NumPy record, or a tuple of integers, which fill `long long` fields.
    A `CUtensorMap` takes a `TensorMap`. `shared` is the dynamic shared memory in bytes. `cluster` is the size
    of a cluster in blocks, and `dependent` allows a programmatic dependent launch. Both need sm_90.
    """
    if not _active_calls:
        raise MutkernError("launch() works only in an implementation that mutkern is running")
    call = _active_calls[-1]
    sources = dict(call.runner.program.sources)
    if file not in sources:
        raise MutkernError(f"{file} is not among this implementation's files: {', '.join(sources)}")
    names = (name for name in sources if name != file and not name.endswith((".py", ".cu")))
    headers = tuple((posixpath.relpath(n, posixpath.dirname(file) or "."), sources[n]) for n in names)
    unit = nvrtc.Unit(file, sources[file], kernel, call.runner.device.arch, headers)
    attributes = Attributes(None if cluster is None else as_dim3("cluster", cluster), dependent)
    call.runner.launch_cuda(unit, as_dim3("grid", grid), as_dim3("block", block), shared, args, attributes)


def with_schedule(kernel: Callable[..., Any], schedule: str) -> Callable[..., Any]:
    """Returns the kernel with its warps delayed, to reveal races.

    `schedule` is the order of the warps: "forward", "reverse" or "shuffled". Outside an audit, only the
    Triton kernels that `kernel` launches are affected.
    """
    if schedule not in SCHEDULES:
        raise MutkernError(f"there is no schedule {schedule!r}; there are: {', '.join(SCHEDULES)}")
    if (method := getattr(kernel, "with_schedule", None)) is not None:
        rescheduled: Callable[..., Any] = method(schedule)
        return rescheduled

    def run_with_schedule(*inputs: Any, **keywords: Any) -> Any:
        on_gpu = any(isinstance(x, torch.Tensor) and x.is_cuda for x in (*inputs, *keywords.values()))
        device = open_device(choose("cuda" if on_gpu else "cpu"))
        runner = Runner(Program(Path(), ()), device, function=functools.partial(kernel, **keywords))
        return runner(inputs, RunOptions(schedule=schedule))[0]

    vars(run_with_schedule)["__wrapped__"] = kernel  # for its signature
    return run_with_schedule


class Runner:
    """Runs one program on a device. Any state in its launch code or kernels lasts as long as the runner."""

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
        self._queued: list[Callable[[], None]] = []

    def load(self) -> Callable[..., Any]:
        """Executes the module of the launch code once, and returns its `kernel` function."""
        if self._function is None and self.program.is_external:
            with self.routing(RunOptions()):
                self._function = load_external(self.program, self)
        self._function = self._function or self.program.load()
        return self._function

    @property
    def fill(self) -> int:
        """The byte that fresh memory holds in the current call."""
        return _active_calls[-1].run_options.fill

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """A context for calls that belong together, such as the calls of one run of a checker."""
        yield

    def __call__(
        self, inputs: Sequence[Any], run_options: RunOptions, form: Form | None = None
    ) -> tuple[Any, Trace]:
        """Calls the launch code, and returns its result and the device's trace.

        With a `form`, the inputs are that form's tensors, and it supplies the rest of the call.
        """
        self._callers_stream = current_stream()
        return self._call_within_limit(inputs, run_options, form)

    def _call_within_limit(
        self, inputs: Sequence[Any], run_options: RunOptions, form: Form | None
    ) -> tuple[Any, Trace]:
        if self.original is None:
            return self._call(inputs, run_options, form)
        with without_torch_modes():
            pairs = zip(form.inputs, inputs, strict=True) if form else ()
            saved = [(x, x.clone()) for name, x in pairs if form and name in form.updated]

        def restored() -> Sequence[Any]:
            for x, values in saved:
                x.copy_(values)
            return inputs

        try:
            return self._call(inputs, replace(run_options, step_limit=MIN_STEP_LIMIT), form)
        except StepLimitReached:
            # Few calls get here, so the original's steps are counted only now.
            limit = step_limit(self.original(restored(), RunOptions(), form)[1].steps)
            if limit == MIN_STEP_LIMIT:
                raise
        return self._call(restored(), replace(run_options, step_limit=limit), form)

    def _call(self, inputs: Sequence[Any], run_options: RunOptions, form: Form | None) -> tuple[Any, Trace]:
        try:
            with self.routing(run_options) as trace, self.busy_streams():
                function = self.load()
                with beneath_other_modes(FreshMemory(run_options.fill)), self._tracking(run_options, trace):
                    return form.call(function, inputs) if form else function(*inputs), trace
        except Exception as error:
            raise triton.compile_error(error) or error from None

    def _tracking(self, run_options: RunOptions, trace: Trace) -> contextlib.AbstractContextManager[None]:
        if not run_options.tracks_streams:
            return contextlib.nullcontext()
        return unjoined.tracking(self.program, self.device.is_simulated, trace)

    @contextlib.contextmanager
    def routing(self, run_options: RunOptions) -> Iterator[Trace]:
        """A context in which every kernel launch goes to this runner's device."""
        with self.calling(run_options) as trace, self.routing_triton(), autotune.frozen(with_trial_run=True):
            yield trace

    @contextlib.contextmanager
    def calling(self, run_options: RunOptions) -> Iterator[Trace]:
        """A context for one call. Its launches use these options, and add to the trace that it yields."""
        _active_calls.append(call := _ActiveCall(self, run_options, Trace()))
        try:
            yield call.trace
        finally:
            _active_calls.pop()

    def routing_triton(self) -> contextlib.AbstractContextManager[None]:
        device = self.device
        return triton.routed(device.arch, device.shared_limit, self._launch_triton, device.capability)

    def launch_cuda(
        self,
        unit: nvrtc.Unit,
        grid: Dim3,
        block: Dim3,
        shared: int,
        args: Sequence[Any],
        attributes: Attributes = NO_ATTRIBUTES,
    ) -> None:
        self.launch_compiled(nvrtc.compile_unit(unit), grid, block, shared, args, attributes)

    def _launch_triton(
        self, kernel: Kernel, grid: Dim3, threads: int, shared: int, args: list[Any], attributes: Attributes
    ) -> None:
        self.launch_compiled(kernel, grid, (threads, 1, 1), shared, args, attributes)

    def launch_compiled(
        self,
        kernel: Kernel,
        grid: Dim3,
        block: Dim3,
        shared: int,
        args: Sequence[Any],
        attributes: Attributes = NO_ATTRIBUTES,
    ) -> None:
        call = _active_calls[-1]
        with without_torch_modes(), unjoined.launching() as is_in_time:
            bound = replace(
                bind(kernel, grid, block, shared, args, attributes), may_race=self.program.may_race
            )
            if self.device.arch < 90 and bound.needs_sm90:
                raise NotSimulated(f"{kernel.name}: clusters and tensor maps need a GPU of sm_90 or later")
            call.trace.launches += 1
            if call.run_options.skips_kernels or not is_in_time:
                return
            if kernel.ptx not in self._loaded:
                self._loaded[kernel.ptx] = self.device.load(kernel)
            run, stream = self._loaded[kernel.ptx], current_stream()
            if stream != self._callers_stream and not call.run_options.sanitize:
                bound = replace(bound, other_stream=stream)
            elif stream != self._callers_stream and self.program.adds_stream:
                self._queued.append(lambda: run(bound, call.run_options, call.trace))
                return
            run(bound, call.run_options, call.trace)
            call.trace.cost += call.trace.steps * math.prod(grid) * bound.warps

    @contextlib.contextmanager
    def busy_streams(self) -> Iterator[None]:
        """A context for one call of the launch code.

        The judge takes a stream that a rule added to be busy until that code waits for the whole device.
        """

        def run_queued() -> None:
            unjoined.note_device_wait()
            with without_torch_modes():
                while self._queued:
                    self._queued.pop(0)()

        try:
            with (
                monkeypatches.before_synchronize(run_queued)
                if self.program.adds_stream
                else contextlib.nullcontext()
            ):
                yield
        finally:
            self._queued.clear()


def current_stream() -> int:
    """The handle of torch's current CUDA stream, or 0. It does not make torch initialise CUDA."""
    return torch.cuda.current_stream().cuda_stream if torch.cuda.is_initialized() else 0  # type: ignore[no-untyped-call]
