"""Jobs of many experiments, any of which may leave the worker unusable, as a crash on a GPU does."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mutkern.workers.nursery import Failure
from mutkern.workers.pool import Pool

Result = TypeVar("Result")


class _Spent(BaseException):
    pass


@dataclass
class Notebook:
    """The results so far. A job starts again in a new worker, and finds them here."""

    is_spent: Callable[[], bool]
    notes: dict[Hashable, Any] = field(default_factory=dict)

    def recall(self, key: Hashable, experiment: Callable[[], Result]) -> Result:
        if key not in self.notes:
            if self.is_spent():
                raise _Spent
            self.notes[key] = experiment()
        result: Result = self.notes[key]
        return result


def map_with_notebooks(
    pool: Pool,
    stage: str,
    function: Callable[..., Result],
    jobs: Sequence[tuple[Any, ...]],
    timeout: float | None = None,
) -> list[Result | Failure]:
    """`function` takes a notebook and then a job's arguments. It must ask the same questions each time."""
    attempts = [(function, Notebook(pool.is_spent), job) for job in jobs]
    results = dict(pool.stream(stage, _attempt, attempts, timeout, go_on=_go_on))
    return [results[index] for index in range(len(jobs))]


def _attempt(function: Callable[..., Any], notebook: Notebook, job: tuple[Any, ...]) -> Any:
    try:
        return function(notebook, *job)
    except _Spent:
        return notebook


def _go_on(job: tuple[Any, ...], result: Any) -> tuple[Any, ...] | None:
    return (job[0], result, job[2]) if isinstance(result, Notebook) else None
