"""A program of any kind as the checker."""

import os
import re
import select
import shlex
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Protocol

from mutkern.errors import MutkernError

_PLACEHOLDER = re.compile(r"\{(solution|problem)\}")
_WINDOW_BYTES, _OVERLAP_BYTES = 2**24, 2**20
_SHELLS = ("sh", "bash", "dash", "zsh")


@dataclass(frozen=True)
class Command:
    """A command line, in which {solution} and {problem} stand for files. No shell is involved.

    It accepts a kernel if it exits with 0, or instead if `accept` is found in its output. It rejects one
    if `reject` is found there. Both are regular expressions.
    """

    template: str
    _: KW_ONLY
    accept: str | None = None
    reject: str | None = None

    def __post_init__(self) -> None:
        try:
            if not shlex.split(self.template):
                raise MutkernError("the command is empty")
        except ValueError as error:
            raise MutkernError(f"cannot read the command {self.template!r}: {error}") from None
        for pattern in filter(None, (self.accept, self.reject)):
            try:
                re.compile(pattern)
            except re.error as error:
                raise MutkernError(f"{pattern!r} is not a regular expression: {error}") from None


def command_line(command: Command, files: Mapping[str, Path]) -> list[str]:
    """The words are split before the paths go in, so no character of a path means anything."""
    words = shlex.split(command.template)

    def filled(word: str, before: str) -> str:
        is_script = Path(words[0]).name in _SHELLS and re.fullmatch(r"-\w*c", before)
        return _PLACEHOLDER.sub(lambda match: (shlex.quote if is_script else str)(str(files[match[1]])), word)

    return [filled(word, before) for word, before in zip(words, ["", *words], strict=False)]


def named_files(command: Command) -> list[Path]:
    """The user's scripts and data among its words."""
    paths = (Path(word).resolve() for word in shlex.split(command.template) if os.path.isfile(word))  # noqa: PTH113, since a word may be too long for a name
    return [path for path in paths if path.is_relative_to(Path.cwd()) or path.suffix in (".py", ".sh")]


class Server(Protocol):
    """What answers a command's requests while it runs."""

    def fileno(self) -> int: ...

    def serve(self) -> None: ...


def execute(
    command: Command, files: Mapping[str, Path], environment: Mapping[str, str], server: Server | None = None
) -> tuple[int, bool, str]:
    """Runs the command. Returns its exit code, whether it accepts the kernel, and its last line.

    If its output has accepted the kernel for good, its next request ends it. A benchmark may follow a check.
    """
    words, found, last = command_line(command, files), set[str](), ""
    try:
        process = subprocess.Popen(
            words, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    except OSError as error:
        raise MutkernError(f"cannot run {words[0]}: {error.strerror}") from None
    with process:
        for text in _windows(process, server, None if command.reject else command.accept):
            found |= {p for p in (command.accept, command.reject) if p and re.search(p, text, re.MULTILINE)}
            last = text.rstrip().rpartition("\n")[2].strip()[:400] or last
    is_accepted = command.accept in found if command.accept else process.returncode == 0
    return process.returncode, is_accepted and command.reject not in found, last


def _windows(process: subprocess.Popen[bytes], server: Server | None, enough: str | None) -> Iterator[str]:
    """Overlapping parts of its output, in whole lines. It ends with the process, not with its children."""
    assert process.stdout is not None
    held, source, searched = bytearray(), process.stdout.fileno(), 0
    watched: list[int | Server] = [source, server] if server else [source]
    while True:
        has_ended = process.poll() is not None
        ready = select.select(watched, [], [], 0 if has_ended else 0.1 if source in watched else 0.005)[0]
        held += (data := os.read(source, _OVERLAP_BYTES) if source in ready else b"")
        if source in ready and not data:
            watched.remove(source)
        if server and ready == [server]:
            if (
                enough
                and searched != (searched := len(held))
                and re.search(enough, held.decode(errors="replace"), re.M)
            ):
                process.terminate()
                has_ended = True
            else:
                server.serve()
        if has_ended or not watched:  # one read empties a pipe
            yield held.decode(errors="replace")
            return
        if len(held) > _WINDOW_BYTES:
            end = held.rfind(b"\n", _WINDOW_BYTES // 2) + 1 or len(held)
            yield held[:end].decode(errors="replace")
            del held[: held.find(b"\n", end - _OVERLAP_BYTES, end) + 1 or end - _OVERLAP_BYTES]
