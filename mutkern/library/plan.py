"""What one trial is to do. A trial is one run of some tests, in a process of its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mutkern import cache
from mutkern.compile.autotune import Choices
from mutkern.corpus.program import Program
from mutkern.device import Target
from mutkern.device.base import RunOptions
from mutkern.library.project import Project


@dataclass(frozen=True)
class Plan:
    project: Project
    program: Program  # the project's files, one of them perhaps mutated
    target: Target
    seed: int
    folder: Path  # the audit's own; it holds the original's answers
    name: str = ""  # of the trial's folder in that one
    tests: tuple[str, ...] | None = None  # in this order; None for all
    stops_at_failure: bool = False
    run_options: RunOptions = field(default_factory=RunOptions)
    step_limits: Mapping[str, int] = field(default_factory=dict)  # by scope
    choices: Choices = field(default_factory=dict)
    # collect: list the tests. survey: note which code runs, and on a GPU tune it. record: keep the
    # answers. compare: with those. describe: note the calls' signatures. spoil: make the wrong elements
    # of `spoilt` grossly wrong.
    task: str = "run"
    routes_all: bool = False  # on a GPU too, and not only the kernels of the project's files
    spoilt: frozenset[str] = frozenset()
    provoked: frozenset[tuple[str, str]] = frozenset()  # scopes, with errors that the original raises in them

    @property
    def key(self) -> str:
        """Equal for the same trial in another run of the same audit."""
        rest = (self.stops_at_failure, repr(self.run_options), self.task, sorted(self.spoilt))
        return cache.digest(self.program.sources, self.tests, self.choices, rest)[:32]

    @property
    def journal(self) -> Path:
        return self.folder / self.name / "journal"
