"""Runs some checkers on one subject, from the arguments of an audit to its reports."""

import contextlib
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from msgspec import UNSET

from mutkern import cache
from mutkern.api.common import start_worker
from mutkern.api.request import Request
from mutkern.api.rounds import Rounds
from mutkern.audit.checker import Checker
from mutkern.audit.engine import Audit
from mutkern.audit.resume_log import ResumeLog
from mutkern.audit.subject import Result, Subject
from mutkern.audit.trials import Trials
from mutkern.changes import Changes
from mutkern.device import Target
from mutkern.errors import BaselineError, MutkernError
from mutkern.files import Json
from mutkern.mutate.mutants import Mutant
from mutkern.report import entries, output, schema, scores
from mutkern.report.comparison import compare
from mutkern.report.coverage import describe_coverage
from mutkern.report.privacy import from_here, shown, without_paths
from mutkern.report.reading import read_baseline
from mutkern.selection import in_shard, select
from mutkern.workers.pool import Pool, TimeIsUp

_SAMPLE_DONE = "sample"  # in the log


class _Scope(NamedTuple):
    """What one pass over the variants covers: the whole audit, or a round of one with a time limit."""

    request: Request
    chosen: list[Mutant]
    skipped: Json  # the settings that differ from the subject's


class Session:
    """A shard, or a run on changed lines, still audits every original, since its verdicts depend on them."""

    def __init__(self, checkers: Mapping[str, Checker], subject: Subject, request: Request) -> None:
        self._checkers, self._subject, self._request = checkers, subject, request
        self._changes = None if request.since is None else Changes(request.since)
        self.chosen = self._selected(request)
        if not self.chosen:
            raise MutkernError(f"{subject.name}: no mutants of these families and rules")
        self._baseline = {} if request.baseline is None else read_baseline(request.baseline).verdicts
        self.command = ""
        self.results: dict[str, list[Result]] = {}
        self.reports: dict[str, schema.Report] = {}
        self.seconds: dict[str, float] = {}  # of a typical run on an original
        self.unusable: dict[str, BaselineError] = {}

    @property
    def folders(self) -> set[Path]:
        """The folders that a worker on another machine needs."""
        homes = {checker.files[0].parent for checker in self._checkers.values()}
        return self._subject.folders(self.chosen) | homes

    def run(self, target: Target, pool: Pool) -> None:
        request = self._request
        self._device = target.device if self._subject.runs_anywhere else "auto"
        self._device += f":sm_{target.capability}" if target.capability else ""
        self._environment = environment = start_worker(target, pool)
        self._hashes = request.hashes(self._subject.start(self.chosen, target, pool))
        texts = {name: cache.digest(checker.text) for name, checker in self._checkers.items()}
        with (
            request.log(texts, self._hashes, environment, self._subject.has_contexts) as log,
            cache.scratch() as scratch,
        ):
            self._subject.validate()
            if not (audits := self._check_originals(pool, log, scratch)):
                return
            if request.within:
                self._check_in_rounds(audits, log, pool)
            else:
                self._check_variants(audits, log, _Scope(request, self.chosen, {}))

    def save(self) -> schema.Report | schema.Comparison:
        output.save(whole := self._whole(), self._request.out, None if "" in self.reports else self.reports)
        return whole

    def _whole(self) -> schema.Report | schema.Comparison:
        """The report of a checker without a name, or else the comparison."""
        if "" in self.unusable:
            raise self.unusable[""]
        if "" in self.reports:
            return self.reports[""]
        unusable = {name: without_paths(str(why).partition(": ")[2]) for name, why in self.unusable.items()}
        if not self.reports:
            raise BaselineError("; ".join(f"{name}: {reason}" for name, reason in unusable.items()))
        return compare(self.reports, unusable, self.seconds, self.command)

    def _selected(self, request: Request) -> list[Mutant]:
        filters = (request.family, request.rule, request.sample, request.seed, request.stratify)
        return select(self._subject.mutants, self._subject.rules, *filters)

    def _check_originals(self, pool: Pool, log: ResumeLog, scratch: Path) -> dict[str, Audit]:
        request, audits = self._request, {}
        files = (file for checker in self._checkers.values() for file in checker.files)
        likely = [] if request.within else in_shard(self._narrowed(files, self.chosen)[0], request.shard)
        for name, checker in self._checkers.items():
            log.depend_on(checker.files, name)
            options = (request.seed, request.repeats, request.timeout, scratch, request.explain)
            try:
                audit = Audit(self._subject.planner(Trials(pool, checker, *options, log, name), likely))
                audit.check_originals()
                audit.require_usable()
                audits[name] = audit
            except BaselineError as error:
                self.unusable[name] = error
        return audits

    def _check_in_rounds(self, audits: Mapping[str, Audit], log: ResumeLog, pool: Pool) -> None:
        """Audits ever larger samples, and keeps the last that was finished. The first has no time limit.

        Whatever ended in time within a round would be no random sample, since misses take longest.
        """
        request, total = self._request, sum(not mutant.benign for mutant in self.chosen)
        rounds = Rounds(total, pool.size, request.deadline, log.get(_SAMPLE_DONE, may_reuse=False) or 0)
        skipped = {k: v for audit in audits.values() for k, v in audit.planner.hurry(True).items()}
        with contextlib.suppress(TimeIsUp):
            while rounds.size < total or skipped:
                sample = replace(request, sample=rounds.size, stratify=request.stratify or not request.sample)
                own = sample if rounds.size < total else request
                self._check_variants(audits, log, _Scope(own, self._selected(own), skipped))
                for report in self.reports.values():
                    report.settings.within = request.within or UNSET
                log.put(_SAMPLE_DONE, rounds.size)
                pool.deadline = request.deadline
                if request.interim:
                    request.interim(schema.to_json(self._whole()))
                if rounds.size == total:
                    break
                rounds.advance()
            for audit in audits.values():
                audit.planner.hurry(False)
            self._check_variants(audits, log, _Scope(request, self.chosen, {}))

    def _check_variants(self, audits: Mapping[str, Audit], log: ResumeLog, scope: _Scope) -> None:
        """Nothing is kept unless all checkers are done."""
        request, files = scope.request, (path for name in audits for path in log.files_of(name))
        whole, culprit = self._narrowed(files, scope.chosen)
        mine = in_shard(whole, request.shard)
        elsewhere = list(set(whole) - set(mine))
        classifications = self._subject.classify(mine, elsewhere)
        for audit in audits.values():
            audit.planner.elsewhere = elsewhere
        self.results = {name: a.check_variants(classifications, self._baseline) for name, a in audits.items()}
        self.command = self._command(list(self._checkers.values()), scope)
        for name, audit in audits.items():
            results = self.results[name]
            head = self._head(self._checkers[name], audit, log.files_of(name).values(), scope)
            if self._changes:
                everything = shown(culprit) if culprit else None
                head.since = schema.Since(commit=self._changes.commit, everything=everything)
            if request.shard:
                codes = {r.mutant.id: r.classified.code for r in results if r.classified.code}
                digest = cache.digest([mutant.id for mutant in whole])[:16]
                head.shard = schema.Shard(whole=digest, ids=[mutant.id for mutant in mine], codes=codes)
            has_tests = head.tests is not UNSET
            described = [entries.describe_result(result, self._subject.root, has_tests) for result in results]
            self.reports[name] = scores.assemble(head, described)
            self.seconds[name] = round(statistics.median([o.seconds for o in audit.originals] or [0.0]), 4)

    def _narrowed(
        self, checker_files: Iterable[Path], chosen: list[Mutant]
    ) -> tuple[list[Mutant], Path | None]:
        """The chosen mutants that --since keeps. If that is all, also the file that is the reason."""
        if (changes := self._changes) is None:
            return chosen, None
        folders = [*map(Path, self._request.rules), *(f for c in self._checkers.values() for f in c.folders)]
        # A file that was deleted is among the changes, and no longer among the files.
        files = {*checker_files, *self._request.rule_files, *changes.edited_in(folders)}
        narrowed, culprit = self._subject.changed(changes, chosen, files)
        if culprit := culprit or changes.first_unseen(files, self._subject.own_files):
            return chosen, culprit
        return narrowed, None

    def _head(
        self, checker: Checker, audit: Audit, file_digests: Iterable[str], scope: _Scope
    ) -> schema.Head:
        subject, root = self._subject, self._subject.root
        parts = sorted([cache.digest(checker.text), *file_digests, *audit.planner.tests])
        hashes = {"checker": cache.digest(parts)[:16], **self._hashes}
        settings = schema.Settings(
            checker=checker.label, **subject.settings | scope.skipped, **scope.request.settings
        )
        if settings.mutate is UNSET:
            settings.preset = checker.is_preset
        else:
            settings.pytest_args = list(checker.last_words)
        return schema.Head(
            environment=self._environment,
            settings=settings,
            provenance=schema.Provenance(
                command=self._command([checker], scope), folder=from_here(root), hashes=hashes
            ),
            assumptions=list(subject.assumptions),
            unaudited=[*subject.unaudited, *entries.describe_failures(audit.originals, root)] or UNSET,
            originals=list(entries.describe_originals(audit.originals, root)),
            coverage=describe_coverage(audit.originals),
            gaps=entries.describe_regions(subject.gaps(o.program for o in audit.originals), root) or UNSET,
            sources=entries.describe_sources(
                [*(o.program for o in audit.originals), *subject.other_sources], root
            ),
            **audit.planner.describe(),
        )

    def _command(self, checkers: Sequence[Checker], scope: _Scope) -> str:
        words = [word for checker in checkers for word in checker.words]
        words = [self._subject.command, *words, *self._subject.words]
        words += [word for name, value in scope.skipped.items() for word in (f"--{name}", str(value))]
        return scope.request.command(words, self._device, checkers[0].last_words)
