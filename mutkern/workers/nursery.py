"""The process that forks workers, and the loop that they run.

It imports torch once and never touches CUDA, so replacing a worker after a GPU fault costs a fork
instead of an import. Unlike multiprocessing's fork server, it does not re-run the user's main script.
"""

from __future__ import annotations

import ctypes
import os
import signal
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection

from mutkern.errors import MutkernError, describe

_PR_SET_PDEATHSIG = 1
FORK, PREPARE = b"f", b"p"


@dataclass(frozen=True)
class Failure:
    """A job gave no result. That is mutkern's failure to judge, never a verdict."""

    reason: str


def main(descriptor: int) -> None:
    requests = socket.socket(fileno=descriptor)
    controller = Connection(os.dup(descriptor))
    try:
        warm_up, is_spent = controller.recv()
        warm_up()
    except Exception as error:
        controller.send(describe(error))
        return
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
        if (pid := os.fork()) == 0:
            try:
                requests.close()
                controller.close()
                _work(Connection(descriptors[0]), is_spent)
            finally:
                os._exit(0)
        os.close(descriptors[0])
        controller.send(pid)


def _work(controller: Connection, is_spent: Callable[[], bool]) -> None:
    os.setsid()  # so that whatever a checker starts can be killed with it
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    own_pid = os.getpid()
    while True:
        function, arguments = controller.recv()
        try:
            result = function(*arguments)
        except MutkernError as error:
            result = error
        except BaseException as error:
            result = Failure(describe(error))
        if os.getpid() != own_pid:  # a checker forked, and its child came back here
            return
        controller.send((result, isinstance(result, Failure) or is_spent()))


if __name__ == "__main__":
    # Results are pickled by class name, so they must not come from a module named __main__.
    from mutkern.workers import nursery

    nursery.main(int(sys.argv[1]))
