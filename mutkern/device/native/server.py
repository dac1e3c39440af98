"""Takes the calls that nvcc/hook.c passes on, from this process or over a socket."""

import contextlib
import ctypes
import os
import selectors
import socket
import struct
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from mutkern.device.native.runtime import Call, Runtime
from mutkern.device.process import WORDS, OtherProcess, Process, ProcessEnded, ThisProcess, receive

_REQUEST = struct.Struct(f"<64s{3 + WORDS}Q")
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_void_p)
_POLL_SECONDS = 0.05


def _call_in(request: bytes) -> Call:
    name, pid, hook, real, *arguments = _REQUEST.unpack(request)
    return Call(name.rstrip(b"\0").decode(), pid, hook, real, tuple(arguments))


class Server:
    """Keeps a runtime for each process, and answers one call at a time."""

    def __init__(self, new_runtime: Callable[[Process], Runtime]) -> None:
        self._new_runtime, self._turn = new_runtime, threading.RLock()
        self._runtimes: dict[int, Runtime] = {}
        self._pids: dict[socket.socket, int] = {}
        self._selector = selectors.EpollSelector()
        self._callback = _CALLBACK(self._answer_here)
        self.own: Runtime | None = None

    @contextlib.contextmanager
    def listening(self) -> Iterator[dict[str, str]]:
        """Yields the environment in which a program finds this server."""
        with tempfile.TemporaryDirectory(prefix="mutkern") as folder, socket.socket(socket.AF_UNIX) as door:
            door.bind(path := str(Path(folder, "socket")))
            door.listen()
            self._selector.register(door, selectors.EVENT_READ, "new")
            try:
                yield {"MUTKERN_SOCKET": path}
            finally:
                for connection in self._pids:
                    connection.close()
                self._selector.close()

    def fileno(self) -> int:
        """It can be read when `serve` has something to do."""
        return self._selector.fileno()

    def serve(self, seconds: float = 0.0) -> None:
        for key, _ in self._selector.select(seconds):
            assert isinstance(key.fileobj, socket.socket)
            if key.data:
                self._pids[connection := key.fileobj.accept()[0]] = 0
                self._selector.register(connection, selectors.EVENT_READ)
            else:
                with self._turn:
                    self._answer_on(key.fileobj)

    @contextlib.contextmanager
    def serving_everywhere(self) -> Iterator[None]:
        """Answers the binaries that this process loads, and in a thread the programs that it starts."""
        is_over = threading.Event()

        def keep_serving() -> None:
            while not is_over.is_set():
                self.serve(_POLL_SECONDS)

        address = ctypes.cast(self._callback, ctypes.c_void_p).value
        with self.listening() as environment:
            # This may be a launcher, such as pip's ctest, which gives its process to another program. So a
            # server that outlasts it keeps the programs.
            for name, value in environment.items():
                os.environ.setdefault(name, value)
            os.environ["MUTKERN_CALLBACK"] = f"{os.getpid()} {address}"
            (thread := threading.Thread(target=keep_serving, daemon=True)).start()
            try:
                yield
            finally:
                is_over.set()
                thread.join()
                del os.environ["MUTKERN_CALLBACK"], os.environ["MUTKERN_SOCKET"]

    def _answer_here(self, request: int) -> int:
        with self._turn:
            self.own = self.own or self._new_runtime(ThisProcess())
            return self.own.answer(_call_in(ctypes.string_at(request, _REQUEST.size)))

    def _answer_on(self, connection: socket.socket) -> None:
        try:
            call = _call_in(receive(connection, _REQUEST.size))
            self._pids[connection] = call.pid
            if call.pid not in self._runtimes:
                self._runtimes[call.pid] = self._new_runtime(OtherProcess(connection, call.hook))
            process = (runtime := self._runtimes[call.pid]).process
            assert isinstance(process, OtherProcess)
            process.connection = connection  # each binary of a process has its own
            process.resume(runtime.answer(call))
        except ProcessEnded:
            self._selector.unregister(connection)
            connection.close()
            self._runtimes.pop(self._pids.pop(connection), None)
