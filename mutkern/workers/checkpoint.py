"""Jobs of many experiments, any of which may leave the worker unusable, as a crash on a GPU does."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mutkern.workers.pool import Step

Result = TypeVar("Result")


class _Spent(BaseException):
    pass


@dataclass
class Checkpoint:
    """The results so far. A job starts again in a new worker, and finds them here."""

    is_spent: Callable[[], bool]
    notes: dict[Hashable, Any] = field(default_factory=dict)

    def get_or_run(self, key: Hashable, experiment: Callable[[], Result]) -> Result:
        if key not in self.notes:
            if self.is_spent():
                raise _Spent
            self.notes[key] = experiment()
        result: Result = self.notes[key]
        return result

    def step(self, function: Callable[..., Any], *arguments: Any, fallback: Any = None) -> Any:
        """`function` takes the notebook and then the arguments. It must ask the same questions each time."""
        return Step(self._attempt, (function, arguments, fallback), fallback=fallback)

    def _attempt(self, function: Callable[..., Any], arguments: tuple[Any, ...], fallback: Any) -> Any:
        try:
            return function(self, *arguments)
        except _Spent:
            return self.step(function, *arguments, fallback=fallback)
