"""The fork server is the process that forks workers. This module also has the loop that workers run.

The server imports torch once and never touches CUDA, so replacing a worker after a GPU exception costs a
fork instead of an import. Unlike multiprocessing's fork server, it does not run the user's main script again.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from mutkern.errors import MutkernError, describe
from mutkern.workers.pool import Failure
from mutkern.workers.processes import kill_descendants

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
FORK, PREPARE = b"f", b"p"
_MAX_GROWTH_BYTES = 2**30  # a worker that has grown by more since its first job is replaced
_retired = threading.Event()


def retire() -> None:
    """Has this worker replaced after its current step."""
    _retired.set()


def main(descriptor: int) -> None:
    # Orphaned processes become this one's children, so even a checker's daemons can be found and killed.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        _serve(socket.socket(fileno=descriptor), Connection(os.dup(descriptor)))
    finally:
        kill_descendants(os.getpid())


def _serve(requests: socket.socket, controller: Connection) -> None:
    gc.disable()  # imports make many objects and little garbage
    try:
        warm_up, is_spent = controller.recv()
        warm_up()
    except Exception as error:
        controller.send(describe(error))
        return
    gc.freeze()  # or garbage collection in each worker would visit all of torch, and copy its pages
    gc.enable()
    controller.send(None)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for the workers
    while True:
        request, descriptors, *_ = socket.recv_fds(requests, 1, 1)
        if request == PREPARE:
            function, arguments = controller.recv()
            controller.send(function(*arguments))
            continue
        if request != FORK:
            return
        environment = controller.recv()
        if (pid := os.fork()) == 0:
            try:
                requests.close()
                controller.close()
                os.environ.update(environment)
                _work(Connection(descriptors[0]), is_spent)
            finally:
                os._exit(0)
        os.close(descriptors[0])
        controller.send(pid)


def _work(controller: Connection, is_spent: Callable[[], bool]) -> None:
    os.setsid()  # so that whatever a checker starts can be killed with it
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with contextlib.suppress(OSError):  # if memory runs out, Linux should kill a worker first
        Path("/proc/self/oom_score_adj").write_text("1000")
    # A checker's children must not hold the connection open, or this process's death would go unnoticed.
    os.set_inheritable(controller.fileno(), False)
    os.register_at_fork(after_in_child=controller.close)
    process, first_size = psutil.Process(), 0
    while True:
        function, arguments = controller.recv()
        try:
            result = function(*arguments)
        except MutkernError as error:
            result = error
        except BaseException as error:
            result = Failure(describe(error))
        if os.getpid() != process.pid:  # a checker forked, and its child came back here
            return
        size = process.memory_info().rss
        first_size = first_size or size
        has_leaked = size - first_size > _MAX_GROWTH_BYTES or _has_children()
        controller.send(
            (result, isinstance(result, Failure) or has_leaked or _retired.is_set() or is_spent())
        )


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


if __name__ == "__main__":
    # Jobs import this module by its name, and `retire` must reach the copy that runs the workers.
    importlib.import_module("mutkern.workers.forkserver").main(int(sys.argv[1]))
