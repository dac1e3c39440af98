"""What can happen while a checker runs. Every kind of checker reports its run as these events."""

from __future__ import annotations

import collections
import contextlib
import io
import os
import pickle
import tempfile
from collections.abc import Collection, Iterable, Iterator
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

import torch
from msgspec import Struct

from mutkern.device.arguments import storage_bytes
from mutkern.model import Rejection
from mutkern.timing.experiment import Observation

if TYPE_CHECKING:
    from mutkern.audit.checker import Trial

NO_TEST = ""  # the scope of what happens outside any test or fixture, such as an import


class Outcome(StrEnum):
    """How one test, or a whole run of a checker, ended."""

    ACCEPTED = "accepted"
    REJECTED = "rejected"
    SKIPPED = "skipped"
    INVALID = "invalid"  # the checker gave no usable answer


class Event(Struct, frozen=True):
    """Something that happened in one scope: a test, a shared fixture, or `NO_TEST`."""


class TestEnded(Event, frozen=True):
    """A test gave its answer. A checker that has no tests counts as one test."""

    outcome: Outcome
    message: str = ""
    seconds: float = 0.0
    fixtures: tuple[str, ...] = ()  # the names of those that the test uses
    how: Rejection = Rejection.CHECK  # if it rejected the variant
    line: int = 0  # of the test function, at which it failed


class TestsCollected(Event, frozen=True):
    """The checker listed its tests, without running them."""

    tests: tuple[str, ...]


class LoadFailed(Event, frozen=True):
    """The tests, or a mutated file, could not be imported."""

    message: str


class VariantFailed(Event, frozen=True):
    """The variant crashed, hung or raised, whatever the checker then made of that."""

    how: Rejection
    message: str
    # If it raised, or CUDA refused its launch: the function of the variant that failed.
    function: str | None = None


class CallReturned(Event, frozen=True):
    """A call of this function of the variant ended normally."""

    function: str


class CannotJudge(Event, frozen=True):
    """The machine or mutkern failed, for example for lack of memory. That says nothing about the variant."""

    message: str


class VariantCalled(Event, frozen=True):
    """The checker called code of the variant."""


class KernelLaunched(Event, frozen=True):
    """A kernel ran on mutkern's device."""

    number: int  # within its scope
    code: str  # a fingerprint of the PTX


class KernelEnded(Event, frozen=True):
    """A launch ended, and took this much work."""

    number: int
    steps: int  # of the busiest warp
    cost: int  # of all warps


class Compared(Event, frozen=True):
    """A varied test came to one of its comparisons."""

    line: int
    is_passed: bool
    tolerances: tuple[tuple[str, float], ...]
    needed: float | None  # the least factor of those with which it passes
    distance: float | None  # between the two sides, relative to their size
    epsilon: float  # of their coarsest dtype


class Observed(Event, frozen=True):
    """An experiment on a timer ended."""

    observation: Observation


class TrialContinues(Event, frozen=True):
    """The worker has become unusable, and a new one must run the rest of the trial."""

    rest: Trial


class FileUsed(Event, frozen=True):
    """The checker imported or read one of the user's files, so its verdicts depend on that file."""

    path: Path


E = TypeVar("E", bound=Event)


class Events:
    """The events of one or more runs, by kind and scope, in the order in which they happened."""

    def __init__(self, pairs: Iterable[tuple[str, Event]] = ()) -> None:
        self.scope = NO_TEST
        self._events: dict[type[Event], dict[str, list[Any]]] = collections.defaultdict(dict)
        for scope, event in pairs:
            self.add(event, scope)

    def add(self, event: Event, scope: str | None = None) -> None:
        """Adds the event to the given scope, or else to the current one."""
        self._events[type(event)].setdefault(self.scope if scope is None else scope, []).append(event)

    def by_scope(self, kind: type[E]) -> dict[str, list[E]]:
        return self._events[kind]

    def of(self, kind: type[E], scopes: Collection[str] | None = None) -> list[E]:
        by_scope = self.by_scope(kind)
        return [e for scope in (by_scope if scopes is None else scopes) for e in by_scope.get(scope, ())]

    def pairs(self) -> list[tuple[str, Event]]:
        groups = (pair for by_scope in self._events.values() for pair in by_scope.items())
        return [(scope, event) for scope, group in groups for event in group]


class EventWriter(Events):
    """Appends events to a file, because the checker may be another program, may fork, or may die."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._written: set[tuple[str, Event]] = set()

    def add(self, event: Event, scope: str | None = None) -> None:
        """Writes the event, unless an equal one has been written in that scope."""
        if (pair := (self.scope if scope is None else scope, event)) not in self._written:
            self._written.add(pair)
            super().add(event, scope)
            os.write(self._descriptor, pickled(pair))

    def close(self) -> None:
        os.close(self._descriptor)


class ForkSafeEvents(Events):
    """Keeps events in memory. Those of a forked child come back through a file."""

    def __init__(self) -> None:
        super().__init__()
        self._process, self._file = os.getpid(), -1

    @contextlib.contextmanager
    def following_forks(self) -> Iterator[None]:
        with tempfile.TemporaryFile("ab+", buffering=0) as file:
            self._file = file.fileno()
            yield
            file.seek(0)
            _read_into(self, io.BytesIO(file.read()))

    def add(self, event: Event, scope: str | None = None) -> None:
        if os.getpid() == self._process:
            super().add(event, scope)
        else:
            os.write(self._file, pickled((self.scope if scope is None else scope, event)))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickles a CPU tensor by its bytes and strides, since torch's own way fails for 8-bit floats."""
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        return _tensor, (storage_bytes(value).numpy(), value.dtype, view_of(value))


def _tensor(data: Any, dtype: torch.dtype, view: tuple[Any, ...]) -> torch.Tensor:
    memory = torch.tensor(data) if data.size else torch.empty(0, dtype=dtype)
    return memory.view(dtype).as_strided(*view)


def view_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The arguments with which `as_strided` makes this tensor from its storage."""
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def pickled(value: object) -> bytes:
    """Pickles a value that may hold CPU tensors of any dtype."""
    _Pickler(data := io.BytesIO()).dump(value)
    return data.getvalue()


def read_events(path: Path) -> Events:
    """Reads what `EventWriter` wrote."""
    events = Events()
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        _read_into(events, file)
    return events


def _read_into(events: Events, file: BinaryIO) -> None:
    """A last event that a dying process cut short is left out."""
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            scope, event = pickle.load(file)
            events.add(event, scope)
