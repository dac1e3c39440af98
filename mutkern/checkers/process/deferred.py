"""The launches that mutkern does not wait for: those of a captured graph, and those of a built project."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from mutkern import monkeypatches
from mutkern.compile.kernel import Kernel
from mutkern.device.base import KernelHang, Launch, RunOptions, StepLimitReached, Trace
from mutkern.device.gpu.in_place import Configuration, InPlace
from mutkern.device.native.on_gpu import GpuRuntime
from mutkern.device.native.runtime import ATTRIBUTE, CLUSTER, DEPENDENT, Runtime
from mutkern.device.process import ThisProcess
from mutkern.device.runner import current_stream


class DeferredLaunches:
    """A failure of theirs is raised at the end of its test, as CUDA would report it at a later call."""

    def __init__(
        self,
        native: Callable[[], Runtime | None],
        note_failure: Callable[[BaseException], None],
        is_on_gpu: bool,
    ) -> None:
        self._is_on_gpu = is_on_gpu
        self._native, self._note_failure = native, note_failure
        self._failure: BaseException | None = None

    @functools.cached_property
    def _captured(self) -> InPlace:
        return InPlace(ThisProcess())

    def capture(
        self,
        kernel: Kernel,
        launch: Launch,
        run_options: RunOptions,
        scope: str,
        on_end: Callable[[Trace], None],
    ) -> None:
        """Adds a kernel, with its address checks, to the graph that torch's current stream is capturing."""
        addresses = [buffer.data_ptr() for buffer in launch.buffers]
        self._captured.allow((), addresses)
        configuration = Configuration(
            launch.grid, launch.block, launch.shared, current_stream(), _attributes(launch)
        )
        self._captured.launch(
            kernel.name, kernel.ptx, configuration, launch.pack(addresses), run_options, True, scope, on_end
        )

    @contextlib.contextmanager
    def following_graphs(self) -> Iterator[None]:
        def replayed(*_: Any) -> None:
            if isinstance(native := self._native(), GpuRuntime):
                native.replayed(current_stream())
            self._captured.replayed(current_stream())
            self.raise_failure()

        with monkeypatches.after_calls(torch.cuda.CUDAGraph, {"replay": replayed}):
            yield

    def settle(self) -> BaseException | None:
        """Waits for the launches so far. Returns the failure of any since the last one was raised."""
        native = self._native()
        try:
            for launcher in (self._captured, native):
                if launcher and not self.is_deadlocked:
                    launcher.settle()
        except BaseException as error:
            self._note_failure(error)
            self._failure = error
        self._failure = self._failure or (native.failure if native else None)
        return self._failure

    def raise_failure(self) -> None:
        if failure := self.settle():
            if not self.is_deadlocked:  # the next test starts afresh
                self._failure = None
                if native := self._native():
                    native.failure = None
            raise failure

    @property
    def is_deadlocked(self) -> bool:
        """Whether a kernel is stuck on the GPU, so that any wait for it would never end."""
        failure = self._failure or ((native := self._native()) and native.failure)
        return (
            self._is_on_gpu and isinstance(failure, KernelHang) and not isinstance(failure, StepLimitReached)
        )


def _attributes(launch: Launch) -> list[bytes]:
    cluster, is_dependent = launch.attributes.cluster or (), launch.attributes.dependent
    wanted = [(CLUSTER, *cluster)] * (math.prod(cluster) > 1) + [(DEPENDENT, 1, 0, 0)] * is_dependent
    return [ATTRIBUTE.pack(*values) for values in wanted]
