"""The controller starts the fork server and talks to it through this module."""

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
from mutkern.workers.forkserver import FORK, PREPARE
from mutkern.workers.processes import kill_descendants

# A fork server takes seconds to start, so the last one is kept. The program's next pool reuses it if it
# needs the same settings.
_spare: dict[object, ForkServerClient] = {}


class ForkServerClient:
    """Starts a fork server (see forkserver.py) and sends it requests."""

    def __init__(self, key: object, setup: bytes, environment: dict[str, str]) -> None:
        self._key, self._ready, self._awaits_reply = key, False, False
        self.is_reused = False
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "mutkern.workers.forkserver", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # only the controller handles Ctrl-C
            )
        self._replies = Connection(os.dup(self._socket.fileno()))
        self._replies.send_bytes(setup)

    @classmethod
    def obtain(cls, warm_up: Callable[[], None], is_spent: Callable[[], bool]) -> ForkServerClient:
        """Returns the spare fork server if it was started with the same settings, or else a new one."""
        setup, environment = pickle.dumps((warm_up, is_spent)), _environment()
        environment.pop("PYTEST_CURRENT_TEST", None)  # pytest changes it for every test
        # Libraries read variables as they are imported, so another environment needs another server.
        key = (setup, frozenset(environment.items()))
        if (spare := _spare.pop(key, None)) is not None and spare._process.poll() is None:
            spare.prepare(os.chdir, (Path.cwd(),), is_harmless=True)
            spare.is_reused = True
            return spare
        return cls(key, setup, environment)

    def fork(self, environment: dict[str, str]) -> tuple[int, Connection]:
        """Starts a worker. Returns its process id and the connection to it."""
        ours, theirs = socket.socketpair()

        def request() -> None:
            socket.send_fds(self._socket, [FORK], [theirs.fileno()])
            self._replies.send(environment)

        with ours, theirs:
            return self._request(request), Connection(ours.detach())

    def prepare(self, function: Callable[..., object], arguments: tuple[Any, ...], is_harmless: bool) -> None:
        """Calls the function in the fork server itself."""

        def request() -> None:
            self._socket.send(PREPARE)
            self._replies.send((function, arguments))

        self._key = self._key if is_harmless else None
        self._request(request)

    def _request(self, request: Callable[[], object]) -> Any:
        try:
            self._awaits_reply = True
            if not self._ready and (error := self._replies.recv()) is not None:
                raise MutkernError(f"cannot start a worker: {error}")
            self._ready = True
            request()
            answer = self._replies.recv()
            self._awaits_reply = False
            return answer
        except (EOFError, OSError):
            raise IncompleteError("cannot start a worker: the process that forks them has died") from None

    def release(self) -> None:
        """Kills all workers, and keeps the fork server as the spare if it can be reused."""
        _stop_spare()
        kill_descendants(self._process.pid)
        # After an interrupted request, its late reply would be mistaken for the reply to the next one.
        if self._awaits_reply or self._key is None:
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
    """Returns the environment variables that a fork server starts with."""
    # Triton's interpreter would bypass the compiler, and it hides the faults that matter most.
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    home = str(Path(__file__).parents[2])
    path = [str(Path(entry).absolute()) for entry in sys.path]
    return inherited | {
        "PYTHONPATH": os.pathsep.join(path if home in path else [*path, home]),
        "PYTHONHASHSEED": "0",
        "MUTKERN_CACHE": str(cache.root()),
        # One thread each: the workers already use all cores, and the order of a sum must not depend on -j.
        **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    }
