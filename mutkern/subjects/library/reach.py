"""Tells from a trace of the unchanged code which tests run the code that a mutant edits."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from mutkern.audit.events import NO_TEST, CallReturned, Events, TestEnded
from mutkern.checkers.process.events import CodeUsed, CudaUsed, FixtureRan, LineRun, TritonUsed
from mutkern.mutate.mutants import Mutant
from mutkern.subjects.library.sources import place_of

E = TypeVar("E", bound=CodeUsed)


@dataclass(frozen=True)
class Test:
    """A test that has run on the unchanged library."""

    name: str
    seconds: float
    scopes: tuple[str, ...]  # its own, and those of the shared fixtures that it uses

    @classmethod
    def of(cls, name: str, trace: Events) -> "Test":
        ended, fixtures = trace.of(TestEnded, [name])[0], trace.by_scope(FixtureRan)
        shared = sorted(scope for scope, ran in fixtures.items() if ran[0].name in ended.fixtures)
        return cls(name, ended.seconds, (name, *shared))


class Reach:
    """What each of some tests runs."""

    def __init__(self, trace: Events, tests: Sequence[Test]) -> None:
        self._trace, self._tests = trace, list(tests)
        self.reaching = functools.cache(self._reaching)  # every step of an audit asks again

    def _reaching(self, mutant: Mutant) -> list[Test]:
        """The tests that run the code which a mutant edits."""
        if (place := place_of(mutant)) is None:
            return self._tests
        if isinstance(place, str):
            return self.launching(mutant.file, place, mutant.language in ("cuda", "cpp"))
        return self.tests_of(LineRun, lambda event: event.file == mutant.file and event.line in place)

    def launching(self, file: str, function: str, is_cuda: bool) -> list[Test]:
        if is_cuda:
            return self.tests_of(CudaUsed, lambda event: function in event.functions)
        return self.tests_of(TritonUsed, lambda event: (event.file, event.function) == (file, function))

    def tests_of(self, kind: type[E], is_wanted: Callable[[E], bool]) -> list[Test]:
        """The tests in which some code ran, and the others that call a function from which it ran.

        A library may cache a compiled kernel or a result. A later test then runs that code only when it is
        alone, as it may be for a mutant.
        """
        found = {scope: [*filter(is_wanted, events)] for scope, events in self._trace.by_scope(kind).items()}
        callers = {event.caller for events in found.values() for event in events}
        calls = self._trace.by_scope(CallReturned).items()
        scopes = {scope for scope, events in found.items() if events}
        scopes |= {scope for scope, events in calls if any(call.function in callers for call in events)}
        return [test for test in self._tests if not scopes.isdisjoint((NO_TEST, *test.scopes))]
