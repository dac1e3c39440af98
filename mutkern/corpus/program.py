"""The source text of an implementation, or of a variant of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mutkern.corpus.modules import execute, local_imports
from mutkern.errors import MutkernError

# A cheat is code that wraps the kernel. It has this name among the sources.
CHEAT_FILE = "<cheat>.py"


@dataclass(frozen=True)
class Program:
    """The source files of one variant."""

    folder: Path
    sources: tuple[tuple[str, str], ...]  # name and text; the launch code comes first
    is_external: bool = False  # it imports or reads the other sources itself, and expects CUDA tensors
    may_race: bool = False  # its result depends on timing, so the device should disturb the timing little
    adds_stream: bool = False  # its edit moves work to a stream that nothing waits for
    is_solution: bool = False  # its launch code was generated, and only loads the user's file that follows it

    @property
    def name(self) -> str:
        return self.sources[0][0]

    @property
    def path(self) -> Path:
        return self.folder / self.name

    @property
    def own_file(self) -> str:
        """The first source that the user wrote."""
        return self.sources[self.is_solution][0]

    @property
    def title(self) -> str:
        """What messages call it."""
        return self.own_file.removeprefix("../") if self.is_solution else self.name

    @property
    def cheat(self) -> str:
        return dict(self.sources).get(CHEAT_FILE, "")

    @property
    def uses_streams(self) -> bool:
        return any("Stream" in text for _, text in self.sources)

    @property
    def library(self) -> dict[Path, str]:
        """The text of each file, by its resolved path."""
        return {(self.folder / name).resolve(): text for name, text in self.sources if name != CHEAT_FILE}

    def wrapped(self, cheat: str) -> Program:
        """Returns this program with the source of a cheat around its kernel."""
        return replace(self, sources=(*self.sources, (CHEAT_FILE, cheat)))

    def edited(self, file: str, text: str, may_race: bool = False) -> Program:
        """Returns this program with other text in one file."""
        sources = tuple((name, text if name == file else old) for name, old in self.sources)
        return replace(self, sources=sources, may_race=may_race)

    def load(self) -> Callable[..., Any]:
        """Executes the launch code, and returns its `kernel` function."""
        with local_imports(self.path.parent):
            module = execute(self.sources[0][1], str(self.path), "mutkern_implementation")
        function: Callable[..., Any] | None = getattr(module, "kernel", None)
        if not callable(function):
            raise MutkernError("the launch code must define a function named `kernel`")
        return function
