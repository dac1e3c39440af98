"""Finds work that has not ended when launch code returns: on another stream, or in another thread."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch.overrides import TorchFunctionMode

from mutkern.corpus.program import Program
from mutkern.device.base import Trace
from mutkern.device.fresh_memory import beneath_other_modes
from mutkern.device.streams import StreamOrder, can_follow
from mutkern.device.threads import Threads

_calls: list[tuple[StreamOrder, Threads]] = []
_device_lock = threading.RLock()  # a device runs one launch at a time


class _TorchCalls(TorchFunctionMode):
    """Reports to the current call, and not to a fixed one, because a thread keeps this mode for life."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for streams, threads in _calls[-1:]:
            threads.note_work()
            streams.add_torch_call(getattr(func, "__name__", ""), args, kwargs or {}, result)
        return result


@contextlib.contextmanager
def tracking(program: Program, is_simulated: bool, trace: Trace) -> Iterator[None]:
    """A context for one call of the launch code, which sets `trace.unjoined`."""
    streams, threads = StreamOrder(is_simulated), Threads()
    _calls.append((streams, threads))
    try:
        with streams.following(), threads.following(), beneath_other_modes(_TorchCalls()):
            yield
            trace.unjoined = streams.has_unjoined and can_follow(program)
        trace.unjoined |= threads.has_unjoined
    finally:
        _calls.pop()


@contextlib.contextmanager
def launching() -> Iterator[bool]:
    """Surrounds a launch. Yields False if a thread makes it after the call has returned, so it is dropped."""
    if not _calls:
        yield True
        return
    streams, threads = _calls[-1]
    with _device_lock:
        streams.add_kernel()
        yield threads.note_work()
        threads.note_work()


def note_device_wait() -> None:
    for streams, _ in _calls[-1:]:
        streams.wait_for_device()
