"""Records the calls that a checker makes to a variant: what went in, and what came out."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from mutkern import cache
from mutkern.audit import arrays
from mutkern.audit.coverage import Coverage, InputsSeen, Reach
from mutkern.audit.events import Events
from mutkern.device.arguments import storage_bytes
from mutkern.device.base import Trace
from mutkern.private_api import is_in_backward_pass, without_torch_modes

if TYPE_CHECKING:
    from types import FrameType

    from mutkern.audit.checker import Checker, Trial
    from mutkern.audit.trials import Run
    from mutkern.workers.pool import Step


@dataclass
class RecordedCall:
    """One call of a variant. Its tensors are the checker's own, and valid only until the call returns."""

    arguments: Mapping[str, Any]
    inputs: dict[str, torch.Tensor] = field(default_factory=dict)
    before: dict[str, Any] = field(default_factory=dict)  # as `Recording.snapshot` took it
    coverage: Coverage | None = None
    frame: FrameType | None = None  # of the called function, unless the checker launched a kernel itself
    function: str = ""  # the first function of the variant that the call reached
    trace: Trace = field(default_factory=Trace)
    epsilon: float = 0.0  # of the coarsest arithmetic, in launches that the recorder was not told of
    has_atomics: bool = False  # in those launches
    # The rest is filled in when the call ends.
    key: str = ""  # equal for the calls at the same point of the same test in two trials
    result: Any = None
    error: BaseException | None = None
    changed: list[str] = field(default_factory=list)  # the inputs that it wrote to


@dataclass
class Recording:
    """What a subject wants done with the calls of one trial. This base class can only measure coverage."""

    covers_inputs: bool = field(default=False, kw_only=True)
    # By default a call is one from a test into any file of the library.
    calls_start_in_mutated_files: ClassVar[bool] = False
    # Other functions in which a call starts, each as its file and its qualified name.
    launchers: frozenset[tuple[str, str]] = field(default=frozenset(), kw_only=True, repr=False)

    def inputs_of(self, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor] | None:
        """The tensors among a call's arguments, by label. A call for which this is None is not recorded."""
        return dict(arrays.tensors_in(arguments, ""))

    def coverage_of(
        self, inputs: Mapping[str, torch.Tensor], arguments: Mapping[str, Any]
    ) -> Coverage | None:
        sizes = {f"{name}.shape[{i}]": {n} for name, x in inputs.items() for i, n in enumerate(x.shape)}
        return Coverage(sizes, {name: Reach.of(x, arrays.sample(x)) for name, x in inputs.items()})

    def snapshot(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """A copy or an `arrays.digest` of each input whose changes are to be noticed."""
        return {}

    def on_launch(self, arguments: list[torch.Tensor], scope: str) -> Callable[[str], None]:
        """Runs before each launch in a checker's own process. Its result is then called with the PTX."""
        return lambda ptx: None

    def on_call(self, call: RecordedCall, events: Events) -> None:
        """Runs in the checker's process as each call ends."""

    def analyse(self, checker: Checker, trial: Trial, events: Events, run: Run) -> Run | Step:
        """Runs in the worker after the trial, and adds to `run` what the calls show."""
        return run


class Recorder:
    """Runs inside the checker, so it switches off the torch modes that may be in force there."""

    def __init__(self, recording: Recording | None, events: Events) -> None:
        self._recording, self._events = recording, events
        self._counts = collections.Counter[tuple[str, str]]()

    @contextlib.contextmanager
    def recording(self, arguments: Mapping[str, Any]) -> Iterator[RecordedCall]:
        """Surrounds a call. The caller must set the `result` and the `trace`."""
        if (call := self.begin(arguments)) is None:
            yield RecordedCall(arguments)
            return
        try:
            yield call
        except BaseException as error:
            self.end(call, None, error)
            raise
        self.end(call, call.result, None)

    def begin(self, arguments: Mapping[str, Any], frame: FrameType | None = None) -> RecordedCall | None:
        if (recording := self._recording) is None:
            return None
        with _undisturbed():
            if (inputs := recording.inputs_of(arguments)) is None:
                return None
            coverage = recording.coverage_of(inputs, arguments) if recording.covers_inputs else None
            return RecordedCall(arguments, inputs, recording.snapshot(inputs), coverage, frame)

    def reach(self, call: RecordedCall, function: str, frame: FrameType | None) -> None:
        """Names the call. Its coverage is that of this function's arguments, and not of a wrapper's."""
        call.function = function
        if self._recording and call.coverage and frame and frame is not call.frame:
            with _undisturbed():
                if inputs := self._recording.inputs_of(frame.f_locals):
                    call.coverage = self._recording.coverage_of(inputs, frame.f_locals)

    def launch(self, arguments: Sequence[Any]) -> Callable[[str], None]:
        """Begins a launch within a recorded call. Returns a function that ends it, given the PTX."""
        assert self._recording is not None
        with _undisturbed():
            tensors = [x for _, x in arrays.tensors_in(list(arguments), "")]
            return _undisturbed()(self._recording.on_launch(tensors, self._events.scope))

    def end(self, call: RecordedCall, result: Any, error: BaseException | None) -> None:
        assert self._recording is not None
        self._counts[place := (self._events.scope, call.function)] += 1
        call.key, call.result, call.error = cache.digest(place, self._counts[place])[:20], result, error
        if call.coverage is not None:
            self._events.add(InputsSeen(call.function, call.coverage))
        with _undisturbed():
            # A backward pass may use the gradient that it is given as scratch memory.
            if error is None and not is_in_backward_pass():
                call.changed = [name for name, old in call.before.items() if _differs(call.inputs[name], old)]
            self._recording.on_call(call, self._events)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    with without_torch_modes(), torch.no_grad():
        yield


def _differs(tensor: torch.Tensor, snapshot: torch.Tensor | str) -> bool:
    if isinstance(snapshot, str):
        return arrays.digest(tensor) != snapshot
    return bool((storage_bytes(tensor).cpu() != storage_bytes(snapshot)).any())
