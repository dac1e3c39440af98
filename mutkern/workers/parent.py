"""The controller's handle on the process that forks workers."""

from __future__ import annotations

import atexit
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from mutkern import cache
from mutkern.errors import IncompleteError, MutkernError
from mutkern.workers.nursery import FORK, PREPARE
from mutkern.workers.processes import kill_descendants

# Starting one takes seconds, so the last is kept for a program's next call, if that would start the same.
_spare: dict[object, Parent] = {}


class Parent:
    def __init__(self, key: object, setup: bytes, environment: dict[str, str]) -> None:
        self._key, self._ready, self._asking = key, False, False
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "mutkern.workers.nursery", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is the controller's to handle
            )
        self._replies = Connection(os.dup(self._socket.fileno()))
        self._replies.send_bytes(setup)

    @classmethod
    def obtain(cls, warm_up: Callable[[], None], is_spent: Callable[[], bool]) -> Parent:
        setup, environment = pickle.dumps((warm_up, is_spent)), _environment()
        environment.pop("PYTEST_CURRENT_TEST", None)  # it changes with every test of a user's
        key = (setup, Path.cwd(), tuple(environment.items()))
        if (spare := _spare.pop(key, None)) is not None and spare._process.poll() is None:
            return spare
        return cls(key, setup, environment)

    def fork(self, environment: dict[str, str]) -> tuple[int, Connection]:
        """A new worker's process id, and the connection to it."""
        ours, theirs = socket.socketpair()

        def request() -> None:
            socket.send_fds(self._socket, [FORK], [theirs.fileno()])
            self._replies.send(environment)

        with ours, theirs:
            return self._ask(request), Connection(ours.detach())

    def prepare(self, function: Callable[..., object], arguments: tuple[Any, ...], is_harmless: bool) -> None:
        def request() -> None:
            self._socket.send(PREPARE)
            self._replies.send((function, arguments))

        self._key = self._key if is_harmless else None
        self._ask(request)

    def _ask(self, request: Callable[[], object]) -> Any:
        try:
            self._asking = True
            if not self._ready and (complaint := self._replies.recv()) is not None:
                raise MutkernError(f"cannot start a worker: {complaint}")
            self._ready = True
            request()
            answer = self._replies.recv()
            self._asking = False
            return answer
        except (EOFError, OSError):
            raise IncompleteError("cannot start a worker: the process that forks them has died") from None

    def release(self) -> None:
        _stop_spare()
        kill_descendants(self._process.pid)
        if self._asking or self._key is None:  # a late answer would be taken for that to the next question
            self._stop()
        else:
            _spare[self._key] = self

    def _stop(self) -> None:
        self._replies.close()
        self._socket.close()
        self._process.kill()
        self._process.wait()


@atexit.register
def _stop_spare() -> None:
    while _spare:
        _spare.popitem()[1]._stop()


os.register_at_fork(after_in_child=_spare.clear)


def _environment() -> dict[str, str]:
    # Triton's interpreter would bypass the compiler, and it hides the faults that matter most.
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    home = str(Path(__file__).parents[2])
    path = [str(Path(entry).absolute()) for entry in sys.path]
    return inherited | {
        "PYTHONPATH": os.pathsep.join(path if home in path else [*path, home]),
        "PYTHONHASHSEED": "0",
        "MUTKERN_CACHE": str(cache.root()),
        # One thread each: the workers fill the cores, and a sum's order must not depend on -j.
        **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    }
