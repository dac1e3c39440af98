"""Kills processes and waits for them, since a killed process keeps its memory for some time."""

import contextlib
import time
from collections.abc import Callable, Collection

import psutil

_WAIT_SECONDS = 10  # a process that is stuck in a driver may never end


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    except psutil.Error:
        return False


def wait_for_end(pids: Collection[int]) -> None:
    _wait_while(lambda: any(map(is_alive, pids)))


def kill_descendants(pid: int) -> None:
    """Kills every descendant of the process, and returns when they have ended."""
    # One scan is not enough: it misses the children of a process that ends during the scan.
    _wait_while(lambda: _kill_living(pid) or _kill_living(pid))


def _kill_living(ancestor: int) -> bool:
    """Kills the descendants, and returns whether any was alive."""
    found = False
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(ancestor).children(recursive=True):
            found |= is_alive(process.pid)
            with contextlib.suppress(psutil.Error):
                process.kill()
    return found


def _wait_while(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while condition() and time.monotonic() < deadline:
        time.sleep(0.005)
