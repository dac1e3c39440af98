"""Reads and writes the memory of this process or another, and calls C functions there."""

import abc
import ctypes
import socket
import struct

from mutkern.device.base import round_up

Argument = int | bytes | bytearray | list[bytes]

WORDS = 12  # of arguments, in each call
_RETURN, _READ, _WRITE, _CALL = range(4)  # as in nvcc/hook.c
_MESSAGE = struct.Struct(f"<{WORDS + 2}Q")
_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_size_t, *[ctypes.c_size_t] * WORDS)
_RTLD_NOW, _LEAST_STAGING_BYTES, _ALIGNMENT = 2, 2**22, 64


class ProcessEnded(Exception):
    """The other process has gone."""


class Process(abc.ABC):
    """`loader` has the addresses of dlopen and dlsym there."""

    def __init__(self, loader: tuple[int, int]) -> None:
        self._dlopen, self._dlsym = loader
        self._symbols: dict[str, int] = {}
        self._staging = self._staging_bytes = self._used = 0

    @abc.abstractmethod
    def read(self, address: int, size: int) -> bytes: ...

    @abc.abstractmethod
    def write(self, address: int, data: bytes) -> None: ...

    @abc.abstractmethod
    def _call(self, function: int, words: list[int]) -> int: ...

    def unpack(self, layout: str, address: int) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self.read(address, struct.calcsize(f"<{layout}")))

    def pack(self, layout: str, address: int, *values: float) -> None:
        self.write(address, struct.pack(f"<{layout}", *values))

    def string(self, address: int) -> str:
        return self.read(address, self.call(self.symbol("strlen"), address)).decode()

    def symbol(self, name: str, library: str = "") -> int:
        if name not in self._symbols:
            handle = self.call(self._dlopen, f"{library}\0".encode(), _RTLD_NOW) if library else 0
            self._symbols[name] = self.call(self._dlsym, handle, f"{name}\0".encode())
        return self._symbols[name]

    def call(self, function: int, *arguments: Argument) -> int:
        """Bytes are passed by their address, and a list as an array of those. A bytearray is read back."""
        words = [a if isinstance(a, int) else self.stage(a) for a in arguments]
        result = self._call(function, [*(word % 2**64 for word in words), *[0] * (WORDS - len(words))])
        for argument, address in zip(arguments, words, strict=True):
            if isinstance(argument, bytearray):
                argument[:] = self.read(address, len(argument))
        return result

    def stage(self, data: bytes | bytearray | list[bytes]) -> int:
        """Copies data into the process. It stays there for the next few calls."""
        if isinstance(data, list):
            data = struct.pack(f"<{len(data)}Q", *map(self.stage, data))
        if 4 * len(data) >= self._staging_bytes:
            self._staging_bytes, self._used = max(8 * len(data), _LEAST_STAGING_BYTES), 0
            self._staging = round_up(self._allocate(self._staging_bytes + _ALIGNMENT), _ALIGNMENT)
        if self._used + len(data) > self._staging_bytes:
            self._used = 0
        address, self._used = self._staging + self._used, round_up(self._used + len(data), _ALIGNMENT)
        self.write(address, bytes(data))
        return address

    @abc.abstractmethod
    def _allocate(self, size: int) -> int: ...


class ThisProcess(Process):
    def __init__(self) -> None:
        self._library = library = ctypes.CDLL(None)
        opener, finder = (ctypes.cast(f, ctypes.c_void_p).value or 0 for f in (library.dlopen, library.dlsym))
        super().__init__((opener, finder))
        self._kept: list[object] = []

    def read(self, address: int, size: int) -> bytes:
        return ctypes.string_at(address, size)

    def write(self, address: int, data: bytes) -> None:
        ctypes.memmove(address, data, len(data))

    def _call(self, function: int, words: list[int]) -> int:
        return int(_FUNCTION(function)(*words))

    def _allocate(self, size: int) -> int:
        self._kept.append(memory := ctypes.create_string_buffer(size))
        return ctypes.addressof(memory)


class OtherProcess(Process):
    """A process that waits in nvcc/hook.c, on `connection`, for the answer to a call."""

    def __init__(self, connection: socket.socket, hook: int) -> None:
        self.connection = connection
        opener, finder, self._malloc = self.unpack("3Q", hook)
        super().__init__((opener, finder))

    def read(self, address: int, size: int) -> bytes:
        self._send(_READ, address, size)
        return receive(self.connection, size)

    def write(self, address: int, data: bytes) -> None:
        self._send(_WRITE, address, len(data), data=data)

    def _call(self, function: int, words: list[int]) -> int:
        self._send(_CALL, function, *words)
        return int.from_bytes(receive(self.connection, 8), "little")

    def _allocate(self, size: int) -> int:
        return self.call(self._malloc, size)

    def resume(self, status: int) -> None:
        self._send(_RETURN, status % 2**64)

    def _send(self, *words: int, data: bytes = b"") -> None:
        try:
            self.connection.sendall(_MESSAGE.pack(*words, *[0] * (WORDS + 2 - len(words))) + data)
        except OSError:
            raise ProcessEnded from None


def receive(connection: socket.socket, size: int) -> bytes:
    rest = memoryview(data := bytearray(size))
    try:
        while rest and (count := connection.recv_into(rest)):
            rest = rest[count:]
    except OSError:
        raise ProcessEnded from None
    if rest:
        raise ProcessEnded
    return bytes(data)
