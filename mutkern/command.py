"""A program of any kind as the checker."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from mutkern.errors import MutkernError

_PLACEHOLDER = re.compile(r"\{(solution|problem)\}")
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


def accepts(command: Command, code: int, output: str) -> bool:
    if command.reject and re.search(command.reject, output, re.MULTILINE):
        return False
    return bool(re.search(command.accept, output, re.MULTILINE)) if command.accept else code == 0
