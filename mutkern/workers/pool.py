"""Hands jobs to worker processes, and replaces the ones that die, hang or are spent."""

from __future__ import annotations

import collections
import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from mutkern.errors import MutkernError
from mutkern.workers.nursery import Failure
from mutkern.workers.parent import Parent

Result = TypeVar("Result")
# Called with the name of a stage, how many of its jobs are done, and how many there are.
Progress = Callable[[str, int, int], None]

_DEFAULT_TIMEOUT = 3600.0
_MOST_DEFAULT_WORKERS = 16  # each holds a CUDA context of its own


def default_size() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_DEFAULT_WORKERS)


@dataclass
class _Worker:
    pid: int
    connection: Connection
    job: int = -1
    deadline: float = 0.0

    def kill(self) -> None:
        for kill in (os.killpg, os.kill):  # a new worker may not lead its group yet
            with contextlib.suppress(ProcessLookupError, PermissionError):
                kill(self.pid, signal.SIGKILL)
        self.connection.close()


class Pool:
    """`warm_up` runs once, before forking. A worker is replaced when `is_spent` says so after a job."""

    def __init__(
        self, size: int, warm_up: Callable[[], None], is_spent: Callable[[], bool], progress: Progress | None
    ) -> None:
        self.size, self.is_spent = size, is_spent
        self._progress = progress or (lambda stage, done, total: None)
        self._idle: list[_Worker] = []
        self._busy: dict[Connection, _Worker] = {}
        self._parent = Parent.obtain(warm_up, is_spent)

    def close(self) -> None:
        for worker in (*self._idle, *self._busy.values()):
            worker.kill()
        self._parent.release()

    def prepare(self, function: Callable[..., object], *arguments: Any, is_harmless: bool) -> None:
        """Runs it in the process that forks workers, so that later ones start with what it did.

        Unless it `is_harmless`, that process is not kept for another pool.
        """
        self._parent.prepare(function, arguments, is_harmless)

    def map(
        self,
        stage: str,
        function: Callable[..., Result],
        jobs: Sequence[tuple[Any, ...]],
        timeout: float | None = None,
        disposable: bool = False,
    ) -> list[Result | Failure]:
        results = dict(self.stream(stage, function, jobs, timeout, disposable=disposable))
        return [results[index] for index in range(len(jobs))]

    def stream(
        self,
        stage: str,
        function: Callable[..., Result],
        jobs: Sequence[tuple[Any, ...]],
        timeout: float | None = None,
        at_once: int | None = None,
        go_on: Callable[[tuple[Any, ...], Any], tuple[Any, ...] | None] = lambda job, result: None,
        disposable: bool = False,
    ) -> Iterator[tuple[int, Result | Failure]]:
        """Each job's index and result, as they finish. A MutkernError in a job is raised here.

        A job that fails is tried once more in a new worker, since the old one may have been to blame.
        If `go_on` makes another job of a job and its result, that one takes its place. A `disposable` job has a
        worker to itself.
        """
        jobs, timeout = list(jobs), timeout or _DEFAULT_TIMEOUT
        waiting, retried, done = collections.deque(range(len(jobs))), set(), 0
        if jobs:
            self._progress(stage, 0, len(jobs))
        while done < len(jobs):
            while waiting and len(self._busy) < (at_once or self.size):
                index = waiting.popleft()
                is_reusable = self._idle and index not in retried and not disposable
                worker = self._idle.pop() if is_reusable else _Worker(*self._parent.fork())
                worker.job, worker.deadline = index, time.monotonic() + timeout
                self._busy[worker.connection] = worker
                with contextlib.suppress(OSError):  # a dead worker is noticed below
                    worker.connection.send((function, jobs[index]))
            for index, result in self._collect(timeout, disposable):
                if isinstance(result, MutkernError):
                    raise result
                if isinstance(result, Failure) and index not in retried:
                    retried.add(index)
                    waiting.append(index)
                    continue
                if (rest := go_on(jobs[index], result)) is not None:
                    jobs[index] = rest
                    waiting.appendleft(index)
                    continue
                done += 1
                self._progress(stage, done, len(jobs))
                yield index, result

    def _collect(self, timeout: float, disposable: bool) -> Iterator[tuple[int, Any]]:
        soonest = min(worker.deadline for worker in self._busy.values())
        ready = wait(list(self._busy), max(0.0, soonest - time.monotonic()))
        for connection, worker in list(self._busy.items()):
            if connection in ready:
                try:
                    result, spent = connection.recv()
                except (EOFError, OSError):
                    result, spent = Failure("the worker process died"), True
            elif time.monotonic() >= worker.deadline:
                result, spent = Failure(f"no answer within {timeout:.0f} s"), True
            else:
                continue
            del self._busy[connection]
            if spent or disposable or len(self._idle) >= self.size:
                worker.kill()
            else:
                self._idle.append(worker)
            yield worker.job, result
