"""What a kind of subject must provide: its variants, and the evidence on which of them are wrong."""

from __future__ import annotations

import abc
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mutkern.audit.checker import Trial, Verdict
from mutkern.audit.events import Outcome
from mutkern.audit.trials import Run, Trials
from mutkern.corpus.problem import Problem
from mutkern.corpus.program import Program
from mutkern.device import Target
from mutkern.model import Reason, Status, status_of
from mutkern.mutate.gaps import Region, find_gaps
from mutkern.mutate.mutants import Mutant
from mutkern.mutate.rule import Rule
from mutkern.report.schema import Unaudited
from mutkern.witness.state import Classification
from mutkern.workers.pool import Pool

if TYPE_CHECKING:
    from mutkern.changes import Changes


@dataclass
class Original:
    """A correct implementation, and what one checker made of it."""

    program: Program
    problem: Problem | None = None
    runs: dict[int, Run] = field(default_factory=dict)  # by seed

    @property
    def accepted_seeds(self) -> list[int]:
        verdicts = ((seed, run.verdict) for seed, run in self.runs.items())
        accepted = [seed for seed, v in verdicts if v.outcome is Outcome.ACCEPTED and v.is_called]
        return [] if self.failure else accepted

    @property
    def failure(self) -> Verdict | None:
        """A run that gave no verdict. Only a KernelBench solution can have one and not end the audit."""
        return next((r.verdict for r in self.runs.values() if r.verdict.outcome is Outcome.INVALID), None)

    def seeds_for(self, mutant: Mutant) -> list[int]:
        """The seeds that a variant may run with. With one that fails here, any fault would seem detected."""
        return list(self.runs) if mutant.benign else self.accepted_seeds

    @property
    def is_called(self) -> bool:
        return any(run.verdict.is_called for run in self.runs.values())

    @property
    def seconds(self) -> float:
        """The time of the quickest run, which had nothing to compile."""
        return min(run.verdict.seconds for run in self.runs.values())


@dataclass(frozen=True, slots=True)
class Result:
    """All that an audit knows of one variant: the judge's classification, and the checker's first run."""

    classified: Classification
    run: Run | None = None
    runs: int = 0
    rejections: int = 0

    @property
    def mutant(self) -> Mutant:
        return self.classified.mutant

    @property
    def status(self) -> Status:
        is_rejected = self.run.verdict.outcome is Outcome.REJECTED if self.run else None
        return status_of(self.mutant.benign, self.classified.reason, is_rejected)

    def classified_as(self, reason: Reason | None, detail: str = "", **more: Any) -> Result:
        return replace(self, classified=replace(self.classified, reason=reason, detail=detail, **more))


class Planner(abc.ABC):
    """A subject's side of one checker's audit: which trials to run, and what their runs prove."""

    trials: Trials
    originals: list[Original]
    least_runs_on_originals = 1
    rejections_to_repeat = 12  # of a checker that runs in the worker, to notice verdicts that vary
    elsewhere: Collection[Mutant] = ()  # the mutants of other shards, which may be duplicates of these
    tests: Sequence[str] = ()  # the names of the checker's tests, which are part of what identifies it
    workload: Mapping[Program, int] = {}  # the variants to come, so that a long audit is announced early

    @abc.abstractmethod
    def original_of(self, mutant: Mutant) -> Original: ...

    @abc.abstractmethod
    def trial(
        self, original: Original, classified: Classification | None, seed: int, is_first: bool
    ) -> Trial:
        """Makes a trial of a variant, or else of the original. The first trial of each gives its status."""

    def prepare(self, mutants: Sequence[Mutant]) -> None:  # noqa: B027
        """Runs once before these variants are screened."""

    def screen(self, classified: Classification) -> Classification:
        """Sets a variant aside if this checker cannot give a verdict on it."""
        return classified

    def check_originals(self) -> None:  # noqa: B027
        """Runs once the originals have their runs. It may raise `BaselineError`."""

    def batches(
        self, waiting: list[Classification], done: Iterable[Result]
    ) -> Iterator[tuple[str, list[Classification]]]:
        """Splits the variants into named steps. After each step, `done` holds its results."""
        yield "Auditing", waiting

    def conclude(self, results: list[Result]) -> list[Result]:
        """Classifies the variants that could be judged only from the checker's calls."""
        return results

    def hurry(self, is_hurried: bool) -> dict[str, Any]:
        """Turns off, or on again, slow work that only refines the rates. Returns the settings that say so."""
        return {}

    def describe(self) -> dict[str, Any]:
        """The fields of the report's head that only this kind of subject has."""
        return {}


class Subject(abc.ABC):
    """The code under audit. It gives the variants, and says which inputs are legal."""

    root: Path  # the report names files from here
    name: str  # for messages
    command, runs_anywhere = "audit", True  # that audits it, and whether that has --device
    rules: dict[str, Rule]
    mutants: list[Mutant]
    programs: Sequence[Program] = ()  # the originals that they were made from
    other_sources: Sequence[Program] = ()  # that variants are placed in, although they are no originals
    assumptions: Sequence[str] = ()  # that were made to import it
    mutates_host_code = False
    has_contexts = False  # each trial names its problem, so an edit of one leaves the others' verdicts valid
    unaudited: Sequence[Unaudited] = ()
    settings: dict[str, Any]  # for the report
    words: list[str]  # that name it on the command line

    @abc.abstractmethod
    def start(self, chosen: Sequence[Mutant], target: Target, pool: Pool) -> str:
        """Gets ready to audit these mutants. Returns a digest of all of the subject that bears on them."""

    def validate(self) -> None:  # noqa: B027
        """Raises unless the originals are correct, as far as that can be told without a checker."""

    @abc.abstractmethod
    def planner(self, trials: Trials, likely: Sequence[Mutant]) -> Planner:
        """Plans one checker's audit. `likely` is a first guess at the mutants, to estimate the time."""

    @abc.abstractmethod
    def classify(self, mutants: Sequence[Mutant], elsewhere: Sequence[Mutant]) -> list[Classification]:
        """Finds what can be known without a checker. Other shards have the mutants `elsewhere`."""

    @abc.abstractmethod
    def changed(
        self, changes: Changes, chosen: list[Mutant], global_files: set[Path]
    ) -> tuple[list[Mutant], Path | None]:
        """The mutants that the changes bear on. If one of `global_files` has changed, all and that file."""

    @property
    def own_files(self) -> set[Path]:
        """The files whose changes `changed` traces to the mutants that they bear on."""
        return {
            file for original in {mutant.original for mutant in self.mutants} for file in original.library
        }

    def gaps(self, programs: Iterable[Program]) -> list[Region]:
        """The code of these originals that has no mutant under any rule."""
        return find_gaps(programs, self.mutants, self.mutates_host_code)

    def stored_witnesses(self, mutant: Mutant) -> list[dict[str, Any]]:
        return []

    def folders(self, chosen: Sequence[Mutant]) -> set[Path]:
        """The folders that a worker on another machine needs."""
        return {self.root}
