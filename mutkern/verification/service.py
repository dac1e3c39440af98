"""Workers that last between calls, and take candidates from any thread of this process."""

import contextlib
import itertools
import queue
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from multiprocessing.connection import wait

from mutkern.device import Target
from mutkern.errors import IncompleteError, MutkernError
from mutkern.verification.batch import Batch
from mutkern.verification.finding import Finding
from mutkern.verification.task import Task
from mutkern.workers.local import LocalPool

# The cache is trimmed only while no pool is open, and training runs for days.
_POOL_SECONDS = 3600.0

Opener = Callable[[], AbstractContextManager[tuple[Target, LocalPool]]]


class Service:
    """One thread owns the pool. If that fails, its candidates get the error, and later ones a new pool."""

    def __init__(self, open_pool: Opener) -> None:
        self._open_pool = open_pool
        self._inbox = queue.SimpleQueue[tuple[Callable[[Target], Task], Future[Finding]]]()
        self._sender, self._receiver = socket.socketpair()
        self._sender.setblocking(False)
        self._futures: dict[int, Future[Finding]] = {}
        self._is_closing = False
        self._thread = threading.Thread(target=self._serve, name="mutkern", daemon=True)
        self._thread.start()

    def submit(self, make_task: Callable[[Target], Task]) -> Future[Finding]:
        self._inbox.put((make_task, future := Future[Finding]()))
        self._wake()
        return future

    def close(self) -> None:
        """Kills the workers. Candidates that have no result yet get an error."""
        self._is_closing = True
        self._wake()
        self._thread.join()
        self._sender.close()
        self._receiver.close()

    def _wake(self) -> None:
        with contextlib.suppress(BlockingIOError):  # then the thread has enough to wake it
            self._sender.send(b".")

    def _serve(self) -> None:
        while not self._is_closing and wait([self._receiver]) and not self._is_closing:
            try:
                with self._open_pool() as (target, pool):
                    self._judge(target, pool)
            except Exception as error:
                self._fail(error)
        self._fail(IncompleteError("the workers have been stopped"))

    def _fail(self, error: Exception) -> None:
        for future in (*self._futures.values(), *(future for _, future in self._arrivals())):
            future.set_exception(error)
        self._futures.clear()

    def _judge(self, target: Target, pool: LocalPool) -> None:
        batch, numbers, end = Batch(pool), itertools.count(), time.monotonic() + _POOL_SECONDS
        while batch or time.monotonic() < end:
            for make_task, future in self._arrivals():
                self._futures[number := next(numbers)] = future
                batch.add(number, make_task(target))
            if self._is_closing:  # the byte that said so has just been read
                return
            if not batch:
                wait([self._receiver], max(0.0, end - time.monotonic()))
                continue
            batch.start_jobs()
            for number, found in batch.finish(pool.collect(until=[self._receiver])):
                future = self._futures.pop(number)
                future.set_exception(found) if isinstance(found, MutkernError) else future.set_result(found)

    def _arrivals(self) -> list[tuple[Callable[[Target], Task], Future[Finding]]]:
        with contextlib.suppress(BlockingIOError):
            self._receiver.recv(2**20, socket.MSG_DONTWAIT)
        return [self._inbox.get() for _ in range(self._inbox.qsize())]
