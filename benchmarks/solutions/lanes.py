"""Runs many audits side by side on one pool, each on one worker.

An audit of all solutions at once waits for its slowest job at every step, and has no result until the end.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import wait
from typing import Any, TypeVar

from mutkern.workers.local import LocalPool

Item = TypeVar("Item")


class OutOfTime(BaseException):
    """The lane's deadline has passed."""


class Lane(LocalPool):
    """One worker of a pool. The controller is not thread-safe, so a thread holds `lock` unless it waits."""

    def __init__(self, pool: LocalPool, lock: threading.Lock) -> None:
        vars(self).update(vars(pool), size=1, _idle=[], _busy={}, _killed=[])
        self._lock, self.deadline = lock, float("inf")

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        self._lock.release()
        try:
            yield
        finally:
            self._lock.acquire()

    def collect(self) -> list[tuple[int, Any]]:
        with self._waiting():
            wait(list(self._busy), 1.0)
        if time.monotonic() > self.deadline:
            self.stop_workers()
            raise OutOfTime
        is_due = wait(list(self._busy), 0) or any(j.deadline < time.monotonic() for j in self._busy.values())
        return super().collect() if is_due else []

    def stop_workers(self) -> None:
        with self._waiting():
            super().stop_workers()


def run_each(pool: LocalPool, work: Callable[[Item, Lane], None], items: Iterable[Item]) -> None:
    lock, queue, lanes = threading.Lock(), iter(list(items)), []

    def serve(lane: Lane) -> None:
        with lock:
            for item in queue:
                work(item, lane)
            lane.stop_workers()

    lanes += [Lane(pool, lock) for _ in range(pool.size)]
    with ThreadPoolExecutor(pool.size) as threads:
        try:
            for future in [threads.submit(serve, lane) for lane in lanes]:
                future.result()
        finally:  # after Ctrl-C or an error, the other threads must end too
            for _ in queue:
                pass
            for lane in lanes:
                lane.deadline = 0.0
