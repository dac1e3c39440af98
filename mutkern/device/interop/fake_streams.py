"""The streams and events of the simulated GPU.

Every kernel has ended when its launch returns, so nothing here waits. But the methods call each other as
torch's do, so that `device/streams.py` can follow both kinds in one way.
"""

from __future__ import annotations

import itertools
import threading
from typing import Any

import torch

_ids = itertools.count()
_local = threading.local()


class Event:
    device = torch.device("cuda", 0)

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def record(self, stream: Stream | None = None) -> None:
        pass

    def wait(self, stream: Stream | None = None) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: Event) -> float:
        return 1.0


class Stream:
    cuda_stream = ptr = device_index = priority = 0  # C++ code may be given the handle, so it is null
    device = torch.device("cuda", 0)

    def __init__(self, *_: Any, **__: Any) -> None:
        self.stream_id, self._contexts = next(_ids), list[StreamContext]()

    def __enter__(self) -> Stream:
        self._contexts.append(StreamContext(self))
        self._contexts[-1].__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._contexts.pop().__exit__()

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: Stream) -> None:
        self.wait_event(stream.record_event())

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True


class StreamContext:
    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        self._previous = current_stream()
        set_stream(self.stream)

    def __exit__(self, *_: object) -> None:
        set_stream(self._previous)


_DEFAULT = Stream()


def current_stream(device: object = None) -> Stream:
    return getattr(_local, "stream", _DEFAULT)


def default_stream(device: object = None) -> Stream:
    return _DEFAULT


def set_stream(stream: Stream | None) -> None:
    _local.stream = stream or current_stream()


def wait_for_device() -> None:
    """Stands for the binding behind `torch.cuda.synchronize`."""


CLASSES: dict[str, Any] = {"Stream": Stream, "Event": Event, "StreamContext": StreamContext}
ACCELERATOR_FUNCTIONS: dict[str, Any] = {
    "current_stream": current_stream,
    "set_stream": set_stream,
    "synchronize": lambda device=None: wait_for_device(),
}
FUNCTIONS: dict[str, Any] = ACCELERATOR_FUNCTIONS | {
    "default_stream": default_stream,
    "stream": lambda stream: StreamContext(stream),
}
