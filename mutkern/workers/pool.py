"""Hands jobs to workers, wherever they are."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from mutkern.errors import MutkernError
from mutkern.workers.backlog import Backlog

Result = TypeVar("Result")
# Called with the name of a stage, how many of its jobs are done, and how many there are.
Progress = Callable[[str, int, int], None]
Environment = frozenset[tuple[str, str]]

_DEFAULT_TIMEOUT = 3600.0


@dataclass(frozen=True)
class Step:
    """A call in a worker. If it returns another step, the job goes on with that, on the same machine."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    timeout: float | None = None
    fallback: Any = None  # the job's result if this step gives none
    environment: Environment = frozenset()  # what its worker must have started with
    topic: int = 0  # a worker whose last job had the same is preferred

    @property
    def seconds(self) -> float:
        return self.timeout or _DEFAULT_TIMEOUT


@dataclass(frozen=True)
class Failure:
    """A job gave no result. That is mutkern's failure to judge, never a verdict."""

    reason: str
    fallback: Any = None


class Pool(abc.ABC):
    size: int

    def __init__(self, progress: Progress | None) -> None:
        self._progress = progress or (lambda stage, done, total: None)
        # From a job's arguments.
        self.environment_for: Callable[[Sequence[Any]], Environment] = lambda arguments: frozenset()

    @abc.abstractmethod
    def start(self, index: int, step: Step, disposable: bool) -> None:
        """On a free worker. A `disposable` job has a new one, which does nothing after it."""

    @abc.abstractmethod
    def collect(self) -> list[tuple[int, Any]]:
        """Waits for something to happen, and returns the jobs that have ended, if any."""

    @abc.abstractmethod
    def dismiss(self) -> None:
        """Ends every worker's process. New ones start when they are needed."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def map(
        self,
        stage: str,
        function: Callable[..., Result | Step],
        jobs: Sequence[tuple[Any, ...]],
        timeout: float | None = None,
        disposable: bool = False,
    ) -> list[Result | Failure]:
        results = dict(self.stream(stage, function, jobs, timeout, disposable=disposable))
        return [results[index] for index in range(len(jobs))]

    def stream(
        self,
        stage: str,
        function: Callable[..., Result | Step],
        jobs: Sequence[tuple[Any, ...]],
        timeout: float | None = None,
        at_once: int | None = None,
        disposable: bool = False,
    ) -> Iterator[tuple[int, Result | Failure]]:
        """Each job's index and result, as they finish. A MutkernError in a job is raised here.

        Jobs with the same object as their first argument have one topic, and go to few workers.
        A job that fails is tried again at the end, alone: the others may have taken its memory or its time.
        """
        needs, failed, done = [*map(self.environment_for, jobs)], list[int](), 0
        # Those that need particular workers go first in their topic, so that they share them.
        order = sorted(range(len(jobs)), key=lambda index: not needs[index])
        topics = [id(job[0]) if job else 0 for job in jobs]
        if jobs:
            self._progress(stage, 0, len(jobs))
        for is_alone in (False, True):
            backlog = Backlog(sorted(failed) if is_alone else order, topics)
            while not backlog.is_empty or backlog.running:
                while not backlog.is_empty and backlog.running < (1 if is_alone else at_once or self.size):
                    if is_alone:
                        self.dismiss()
                    index = backlog.take()
                    step = Step(function, jobs[index], timeout, environment=needs[index], topic=topics[index])
                    self.start(index, step, disposable)
                for index, result in self.collect():
                    backlog.finish(index)
                    if isinstance(result, MutkernError):
                        raise result
                    if isinstance(result, Failure) and not is_alone:
                        failed.append(index)
                        continue
                    yield index, result.fallback or result if isinstance(result, Failure) else result
                    done += 1
                    self._progress(stage, done, len(jobs))
