"""Runs workers on this machine. A worker that dies, hangs, leaks or becomes unusable is replaced."""

import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from typing import Any

from mutkern.workers.forkserver_client import ForkServerClient
from mutkern.workers.pool import Environment, Failure, Pool, Progress, Step
from mutkern.workers.processes import is_alive, wait_for_end


@dataclass
class _Worker:
    """A worker process, as the controller sees it."""

    pid: int
    connection: Connection
    gpu: str | None
    environment: Environment
    topic: int = 0

    def kill(self) -> None:
        for kill in (os.killpg, os.kill):  # a new worker may not lead its group yet
            with contextlib.suppress(ProcessLookupError, PermissionError):
                kill(self.pid, signal.SIGKILL)
        self.connection.close()


@dataclass(frozen=True)
class _Job:
    """A step that a worker is running."""

    index: int
    step: Step
    disposable: bool
    worker: _Worker
    deadline: float


class LocalPool(Pool):
    """A pool of workers that are forked from one fork server.

    `warm_up` runs once in the fork server. `is_spent` runs in a worker after each step, and returns True if
    that worker is unusable and must be replaced. `gpus` are values for CUDA_VISIBLE_DEVICES: if there are
    any, each worker sees only one of them.
    """

    def __init__(
        self,
        size: int,
        warm_up: Callable[[], None],
        is_spent: Callable[[], bool],
        progress: Progress | None = None,
        gpus: Sequence[str] = (),
    ) -> None:
        super().__init__(progress)
        self.size, self._gpus = size, gpus
        self._idle: list[_Worker] = []
        self._busy: dict[Connection, _Job] = {}
        self._killed: list[int] = []  # killed, but perhaps not gone
        self._server = ForkServerClient.obtain(warm_up, is_spent)
        self.is_first = not self._server.is_reused  # no earlier pool has had this fork server

    def prepare(self, function: Callable[..., object], *arguments: Any, is_harmless: bool) -> None:
        """Calls the function in the fork server, so that workers forked later inherit its effects.

        `is_harmless` says that those effects cannot disturb another pool, which may then reuse the server.
        """
        self._server.prepare(function, arguments, is_harmless)

    def start(self, index: int, step: Step, disposable: bool) -> None:
        worker = self._start_worker(step.environment) if disposable else self._worker_for(step)
        worker.topic = step.topic
        self._busy[worker.connection] = _Job(index, step, disposable, worker, time.monotonic() + step.seconds)
        with contextlib.suppress(OSError):  # a dead worker is noticed in collect()
            worker.connection.send((step.function, step.arguments))

    def _worker_for(self, step: Step) -> _Worker:
        for worker in sorted(self._idle, key=lambda worker: worker.topic == step.topic)[::-1]:
            if step.environment <= worker.environment:
                self._idle.remove(worker)
                return worker
        if self._idle:  # free its memory for the new worker
            self._kill(self._idle.pop(0))
        return self._start_worker(step.environment)

    def _start_worker(self, environment: Environment) -> _Worker:
        taken = [job.worker.gpu for job in self._busy.values()]
        gpu = min(self._gpus, key=taken.count, default=None)
        variables = dict(environment) | ({} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu})
        return _Worker(*self._server.fork(variables), gpu, environment)

    def collect(self, until: Sequence[socket.socket] = ()) -> list[tuple[int, Any]]:
        """It also returns when one of the sockets `until` can be read."""
        soonest = min(self.deadline, *(job.deadline for job in self._busy.values()))
        ready, ended = wait([*self._busy, *until], max(0.0, soonest - time.monotonic())), []
        for connection, job in list(self._busy.items()):
            if connection in ready:
                try:
                    result, spent = connection.recv()
                except (EOFError, OSError):
                    result, spent = Failure("the worker process died"), True
            elif time.monotonic() >= job.deadline and not connection.poll():
                result, spent = Failure(f"no answer within {job.step.seconds:.0f} s", is_timeout=True), True
            else:
                continue
            del self._busy[connection]
            if spent or job.disposable or len(self._idle) >= self.size:
                self._kill(job.worker)
            else:
                self._idle.append(job.worker)
            if isinstance(result, Step):
                step = replace(result, environment=job.step.environment, topic=job.step.topic)
                self.start(job.index, step, job.disposable)
            elif isinstance(result, Failure):
                ended.append((job.index, replace(result, fallback=job.step.fallback)))
            else:
                ended.append((job.index, result))
        return ended

    def _kill(self, worker: _Worker) -> None:
        worker.kill()
        self._killed = [*filter(is_alive, self._killed), worker.pid]

    def stop_workers(self) -> None:
        for worker in (*self._idle, *(job.worker for job in self._busy.values())):
            self._kill(worker)
        self._idle, self._busy = [], {}
        wait_for_end(self._killed)  # a job that is tried alone needs their memory

    def close(self) -> None:
        self.stop_workers()
        self._server.release()
