"""One run of some checkers on a corpus, from its arguments to their reports."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Iterable, Mapping
from pathlib import Path

from mutkern import cache
from mutkern.api.request import Request, command_words, describe_since, provenance
from mutkern.audit.checker import Checker
from mutkern.audit.resume_log import ResumeLog
from mutkern.audit.run import Audit, Original
from mutkern.command import Command
from mutkern.corpus.loader import PROBLEM_FILE, LoadedProblem
from mutkern.corpus.overlay import home_of
from mutkern.device import Target
from mutkern.errors import BaselineError, IncompleteError
from mutkern.files import Json, PathLike, bundled
from mutkern.imported.settings import Imported, as_options
from mutkern.library.command import CommandChecker, CommandHarness
from mutkern.mutate.mutants import Mutant
from mutkern.report import entries
from mutkern.report.privacy import shown, without_paths
from mutkern.report.schema import Report
from mutkern.selection import Catalogue, Corpus, in_shard
from mutkern.witness.classify import MutantClassifier
from mutkern.witness.state import ProblemState
from mutkern.workers.pool import Failure, Pool


class Session:
    """A shard, or a run on changed lines, still audits every original: what it does depends on them."""

    def __init__(
        self,
        checkers: Mapping[str, PathLike | Command],
        corpus: Corpus,
        request: Request,
        pool: Pool | None = None,
    ) -> None:
        self._given, self._corpus, self._request = checkers, corpus, request
        self._checkers = {name: _read(checker) for name, checker in checkers.items()}
        self._changes = request.changes()
        self._catalogue = Catalogue.load(corpus, request.rules, pool=pool)
        self._chosen = self._catalogue.select(
            request.family, request.rule, request.sample, request.seed, request.stratify
        )
        self._groups = self._catalogue.by_problem(self._chosen)
        self.command = ""
        self.reports: dict[str, Report] = {}
        self.seconds: dict[str, float] = {}  # of a typical run on an original
        self.unusable: dict[str, BaselineError] = {}

    @property
    def folders(self) -> set[Path]:
        """All that a worker needs."""
        problems = [loaded for loaded, *_ in self._groups]
        files = (file for loaded in problems for original in loaded.originals for file in original.library)
        homes = {checker.path.parent for checker in self._checkers.values()}
        return {self._catalogue.root, *map(home_of, files), *homes}

    def run(self, target: Target, pool: Pool) -> None:
        self.command = self._command(self._given.values(), target)
        (environment,) = pool.map("Starting workers", entries.environment, [(target,)])
        if isinstance(environment, Failure):
            raise IncompleteError(f"cannot start a worker: {environment.reason}")
        states = [ProblemState(loaded, mutants, target, pool) for loaded, mutants, _ in self._groups]
        hashes = self._request.hashes(cache.digest([state.digests for state in states])[:16])
        texts = {name: cache.digest(checker.text) for name, checker in self._checkers.items()}
        with self._request.log(texts, hashes, environment) as log, cache.scratch() as scratch:
            (classifier := MutantClassifier(states)).validate_originals()
            audits = {name: self._audit(name, pool, log, scratch) for name in self._checkers}
            baselines = self._check_originals(audits, states)
            if not baselines:
                return
            whole, culprit = self._narrowed(path for name in audits for path in log.files_of(name))
            own = in_shard(whole, self._request.shard)
            elsewhere = {mutant.original for mutant in set(whole) - set(own) if not mutant.cheat}
            classifications = classifier.run(own, shared=elsewhere)
            root, programs = self._catalogue.root, [o for s in states for o in s.loaded.originals]
            for name, originals in baselines.items():
                results = audits[name].check_variants(classifications, originals)
                files = [texts[name], *log.files_of(name).values()]
                head = {
                    "environment": environment,
                    "settings": self._settings(name),
                    "provenance": provenance(self._command([self._given[name]], target), root, hashes, files),
                    "assumptions": self._catalogue.assumptions,
                    "since": describe_since(self._changes, culprit),
                    **entries.describe_originals(originals, root),
                    "sources": entries.describe_sources(programs, root),
                    **self._request.describe_shard(whole, own, classifier.codes),
                }
                described = entries.describe_results(results, root, self._request.repeats > 1)
                self.reports[name] = entries.assemble(head, described)
                self.seconds[name] = round(statistics.median(o.seconds for o in originals), 4)

    def _audit(self, name: str, pool: Pool, log: ResumeLog, scratch: Path) -> Audit:
        checker, request = self._checkers[name], self._request
        log.depend_on(checker.files, name)
        recordings = scratch if self._settings(name)["explain"] else None
        return Audit(pool, checker, request.seed, request.timeout, request.repeats, recordings, log, name)

    def _check_originals(
        self, audits: Mapping[str, Audit], states: list[ProblemState]
    ) -> dict[str, list[Original]]:
        files = (file for checker in self._checkers.values() for file in checker.files)
        likely = in_shard(self._narrowed(files)[0], self._request.shard)
        workload, baselines = collections.Counter(mutant.original for mutant in likely), {}
        for name, audit in audits.items():
            try:
                audit.require_usable(originals := audit.check_originals(states, workload))
                baselines[name] = originals
            except BaselineError as error:
                self.unusable[name] = error
        return baselines

    def _narrowed(self, checkers_files: Iterable[Path]) -> tuple[list[Mutant], Path | None]:
        """To what has changed. If that is everything, also the file that is the reason."""
        if (changes := self._changes) is None:
            return self._chosen, None
        rules = [*self._request.rule_files, *changes.edited_in(map(Path, self._request.rules))]
        if culprit := changes.first_among([*checkers_files, *rules, *changes.edited_settings]):
            return self._chosen, culprit
        narrowed = []
        for loaded, _, own in self._groups:
            narrowed += own if changes.first_among(_definition(loaded)) else changes.touching(own)
        return narrowed, None

    def _settings(self, name: str) -> Json:
        given = self._given[name]
        label = (
            without_paths(given.template) if isinstance(given, Command) else self._checkers[name].path.name
        )
        # A command's calls are made in another process, where they cannot be experimented on.
        explain = self._request.explain and not isinstance(given, Command)
        return {
            "checker": label,
            "preset": self._checkers[name].path.parent == bundled("oracles").resolve(),
            "corpus": self._catalogue.root.name,
            **self._request.settings,
            "explain": explain,
        }

    def _command(self, checkers: Iterable[PathLike | Command], target: Target) -> str:
        corpus = self._corpus if isinstance(self._corpus, Imported) else Imported(self._corpus)
        words = [word for checker in checkers for word in command_words(checker)]
        return self._request.command([*words, *as_options(corpus, shown)], target.device)


def _read(checker: PathLike | Command) -> Checker:
    return (
        CommandChecker.of(CommandHarness(checker))
        if isinstance(checker, Command)
        else Checker.read(Path(checker))
    )


def _definition(loaded: LoadedProblem) -> list[Path]:
    """The files that bear on all of a problem's mutants."""
    sources = {file for original in loaded.originals for file in original.library}
    files = (loaded.folder / PROBLEM_FILE, *loaded.helpers)
    return [file for file in files if file.resolve() not in sources]
