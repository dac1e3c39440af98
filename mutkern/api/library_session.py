"""One run of a library's tests on its mutants, from its arguments to the report."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from mutkern import cache
from mutkern.api.request import Request, command_words, describe_since, provenance
from mutkern.command import Command, named_files
from mutkern.device import Target
from mutkern.errors import MutkernError
from mutkern.files import Json, PathLike, as_list
from mutkern.library.baseline import Baseline, Harness, Trials
from mutkern.library.command import CommandHarness
from mutkern.library.plan import Plan
from mutkern.library.project import Project
from mutkern.library.run import LibraryAudit
from mutkern.library.with_corpus import search_further
from mutkern.mutate.mutants import Mutant
from mutkern.mutate.rule_files import load_rules
from mutkern.report import entries
from mutkern.report.privacy import shown, without_paths
from mutkern.report.schema import Report
from mutkern.selection import Catalogue, in_shard, select
from mutkern.witness.state import ProblemState
from mutkern.workers.local import LocalPool

Tests = PathLike | Iterable[PathLike] | Command


def harness_for(tests: Tests, pytest_args: Sequence[str]) -> Harness:
    if isinstance(tests, Command):
        return CommandHarness(tests)
    try:
        from mutkern.library.pytest_harness import Pytest
    except ImportError:
        raise MutkernError("auditing tests needs pytest 8 or later, installed beside mutkern") from None
    for test in (names := as_list(tests)):
        if not Path(test.partition("::")[0]).exists():
            raise MutkernError(f"{test}: no such file or folder")
    return Pytest((*names, *pytest_args))


class LibrarySession:
    def __init__(
        self,
        tests: Tests,
        mutate: PathLike | Iterable[PathLike],
        corpus: PathLike | None,
        pytest_args: Sequence[str],
        request: Request,
    ) -> None:
        self._program = tests if isinstance(tests, Command) else None
        self._tests = [] if isinstance(tests, Command) else as_list(tests)
        self._corpus, self._pytest_args, self._request = corpus, pytest_args, request
        self._project, self._changes = Project.read(as_list(mutate)), request.changes()
        rules = {rule.name: rule for rule in load_rules(request.rules)}
        mutants, names = self._project.mutants(list(rules.values())), self._project.names
        self._calibrators = [mutant for mutant in mutants if mutant.benign and rules[mutant.rule].calibrates]
        self._chosen = select(
            mutants, rules, request.family, request.rule, request.sample, request.seed, request.stratify
        )
        if not self._chosen:
            raise MutkernError(f"{', '.join(names.values())}: no mutants of these families and rules")
        self._problems = (
            [] if corpus is None else Catalogue.load(corpus, request.rules, tuple(names)).problems
        )

    def run(self, target: Target, pool: LocalPool, scratch: Path) -> Report:
        request, project = self._request, self._project
        states = [ProblemState(loaded, own, target, pool) for loaded, own in self._problems]
        hashes = request.hashes(cache.digest(project.program.sources, [s.digests for s in states])[:16])
        trials = Trials(pool, harness_for(self._program or self._tests, self._pytest_args), request.timeout)
        baseline = Baseline(trials, Plan(project, project.program, target, request.seed, scratch))
        files = [*baseline.files, *(named_files(self._program) if self._program else ())]
        whole, culprit = self._narrowed(files)
        own, environment = in_shard(whole, request.shard), entries.environment(target)
        checker = cache.digest(repr(self._program), list(self._pytest_args), baseline.collected)
        with request.log(checker, hashes, environment) as log:
            log.depend_on(files, "")
            audit = LibraryAudit(trials, baseline, request.explain, log)
            results = audit.run(own, self._calibrators)
            for state in states:
                results = search_further(results, state)
        parts, root = [checker, *log.files_of("").values()], project.root
        head = {
            "environment": environment,
            "settings": self._settings(),
            "provenance": provenance(self._command(target), root, hashes, parts),
            "assumptions": [],
            "since": describe_since(self._changes, culprit),
            **entries.describe_originals([], root),
            **entries.describe_tests(baseline),
            "sources": entries.describe_sources([project.program], root),
            **request.describe_shard(whole, own, {}),
        }
        described = [entries.describe_tested(r, audit.verdicts[r.classified.mutant], root) for r in results]
        return entries.assemble(head, described)

    def _narrowed(self, tests_files: Iterable[Path]) -> tuple[list[Mutant], Path | None]:
        """To what has changed. If that is everything, also the file that is the reason."""
        if (changes := self._changes) is None:
            return self._chosen, None
        folders = [test.partition("::")[0] for test in self._tests]
        # A test that was deleted is among the changes, and not among the files.
        others = changes.edited_in(map(Path, (*folders, *self._request.rules, *as_list(self._corpus or ()))))
        files = {*tests_files, *others, *self._request.rule_files} - self._project.names.keys()
        culprit = changes.first_among([*files, *changes.edited_settings])
        return self._chosen if culprit else changes.touching(self._chosen), culprit

    def _settings(self) -> Json:
        names = (
            [without_paths(self._program.template)] if self._program else [Path(t).name for t in self._tests]
        )
        return {
            "checker": " ".join(names),
            "corpus": self._corpus and Path(self._corpus).resolve().name,
            **self._request.settings,
            "mutate": list(self._project.names.values()),
            "pytest_args": [*map(without_paths, self._pytest_args)],
        }

    def _command(self, target: Target) -> str:
        given: Sequence[str | Command] = [self._program] if self._program else self._tests
        words = [word for each in given for word in command_words(each)]
        words += [word for file in self._project.names for word in ("--mutate", shown(file))]
        words += ["--corpus", shown(self._corpus)] if self._corpus else []
        return self._request.command(words, target.device, self._pytest_args)
