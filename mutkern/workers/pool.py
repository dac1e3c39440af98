"""The interface of a pool of workers, and the scheduling that local and Ray pools share."""

import abc
import collections
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from mutkern.errors import MutkernError

Result = TypeVar("Result")
# Called with the name of a stage, how many of its jobs are done, and how many there are.
Progress = Callable[[str, int, int], None]
Environment = frozenset[tuple[str, str]]

_DEFAULT_TIMEOUT = 3600.0


@dataclass(frozen=True)
class Step:
    """A function call in a worker. If it returns a Step, the job continues with it on the same machine."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    timeout: float | None = None
    fallback: Any = None  # the job's result if this step gives none
    environment: Environment = frozenset()  # variables that its worker must have started with
    topic: int = 0  # a worker whose last job had the same topic is preferred

    @property
    def seconds(self) -> float:
        return self.timeout or _DEFAULT_TIMEOUT


@dataclass(frozen=True)
class Failure:
    """A job gave no result, for example because its worker died. That is never a verdict on a kernel."""

    reason: str
    fallback: Any = None
    is_timeout: bool = False


class TimeIsUp(Exception):
    """A pool's deadline has passed, and it has stopped its workers."""


class Pool(abc.ABC):
    """Runs jobs in up to `size` workers at once. Callers use `map` or `stream`."""

    size: int
    deadline = math.inf  # by `time.monotonic`

    def __init__(self, progress: Progress | None) -> None:
        self.progress = progress or (lambda stage, done, total: None)
        # Given a job's arguments, this returns the environment variables that its worker needs.
        self.environment_for: Callable[[Sequence[Any]], Environment] = lambda arguments: frozenset()

    @abc.abstractmethod
    def start(self, index: int, step: Step, disposable: bool) -> None:
        """Starts a job on a free worker. A `disposable` job gets a new worker, which is killed after it."""

    @abc.abstractmethod
    def collect(self) -> list[tuple[int, Any]]:
        """Waits for something to happen, and returns the jobs that have ended, if any."""

    @abc.abstractmethod
    def stop_workers(self) -> None:
        """Kills every worker. New workers start when they are needed."""

    @abc.abstractmethod
    def close(self) -> None:
        """Kills every worker and frees the pool's resources."""

    def map(
        self,
        stage: str,
        function: Callable[..., Result | Step],
        jobs: Sequence[tuple[Any, ...]],
        timeout: float | None = None,
        disposable: bool = False,
    ) -> list[Result | Failure]:
        """Calls the function with each job's arguments, and returns the results in the jobs' order."""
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
        """Yields each job's index and result as it finishes. A MutkernError in a job is raised here.

        Jobs with the same object as their first argument have one topic, and are kept on few workers.
        A job that fails is tried again at the end, alone: the others may have taken its memory or its time.
        """
        needs, failed, done = [*map(self.environment_for, jobs)], list[int](), 0
        # Jobs that need a special environment go first in their topic, so that they share workers.
        order = sorted(range(len(jobs)), key=lambda index: not needs[index])
        topics = [id(job[0]) if job else 0 for job in jobs]
        if jobs:
            self.progress(stage, 0, len(jobs))
        for is_alone in (False, True):
            backlog = _Backlog(sorted(failed) if is_alone else order, topics)
            while not backlog.is_empty or backlog.running:
                if time.monotonic() >= self.deadline:
                    self.stop_workers()
                    raise TimeIsUp
                while not backlog.is_empty and backlog.running < (1 if is_alone else at_once or self.size):
                    if is_alone:
                        self.stop_workers()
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
                    self.progress(stage, done, len(jobs))


class _Backlog:
    """Chooses the next job for a free worker.

    A worker stays on one topic, such as a problem, because it has that topic's references and kernels in
    memory. The largest topics start first. Workers share a topic only when every topic has been started.
    """

    def __init__(self, order: Iterable[int], topics: Sequence[int]) -> None:
        self._topics = topics
        queues = collections.defaultdict[int, collections.deque[int]](collections.deque)
        for index in order:
            queues[topics[index]].append(index)
        self._not_started = collections.deque(sorted(queues.items(), key=lambda item: -len(item[1])))
        self._started: dict[int, collections.deque[int]] = {}
        self._workers = collections.Counter[int]()
        self._just_finished: list[int] = []
        self.running = 0

    @property
    def is_empty(self) -> bool:
        return not (self._not_started or self._started)

    def take(self) -> int:
        topic = self._next_topic()
        index = self._started[topic].popleft()
        if not self._started[topic]:
            del self._started[topic]
        self._workers[topic] += 1
        self.running += 1
        return index

    def finish(self, index: int) -> None:
        self._just_finished.append(topic := self._topics[index])
        self._workers[topic] -= 1
        self.running -= 1

    def _next_topic(self) -> int:
        while self._just_finished:
            if (topic := self._just_finished.pop()) in self._started:
                return topic
        if self._not_started:
            topic, queue = self._not_started.popleft()
            self._started[topic] = queue
            return topic
        return max(self._started, key=lambda topic: len(self._started[topic]) / (self._workers[topic] + 1))
