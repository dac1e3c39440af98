"""Auditing the tests of a library."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from mutkern import cache
from mutkern.api.common import workers
from mutkern.api.request import Options, Request, command_words, describe_since, provenance
from mutkern.command import Command, named_files
from mutkern.errors import MutkernError
from mutkern.files import Json, PathLike, as_list, file_digest, write_atomically
from mutkern.report import scores
from mutkern.report.output import save
from mutkern.report.privacy import shown, without_paths
from mutkern.workers.local import LocalPool
from mutkern.workers.pool import Progress

if TYPE_CHECKING:
    from mutkern.device import Target
    from mutkern.library.baseline import Baseline, Trials
    from mutkern.library.project import Project


def audit_library(
    tests: PathLike | Iterable[PathLike] | Command,
    mutate: PathLike | Iterable[PathLike],
    *,
    corpus: PathLike | None = None,
    pytest_args: Sequence[str] = (),
    **options: Unpack[Options],
) -> Json:
    """Mutates the kernels and launch code in the files `mutate`, and runs the tests that reach each mutant.

    With a `corpus`, survivors are also searched for witnesses in its problems' legal domains.
    """
    request, harness = Request.of(options), tests if isinstance(tests, Command) else as_list(tests)
    if request.repeats > 1 or request.ray:
        raise MutkernError(f"--{'ray' if request.ray else 'repeats'} does not go with --mutate")
    with (
        workers(request.device, request.jobs, request.progress) as (target, pool),
        cache.scratch() as scratch,
    ):
        from mutkern.library.project import Project
        from mutkern.library.run import LibraryAudit
        from mutkern.library.with_corpus import search_further
        from mutkern.mutate.rule_files import load_rules
        from mutkern.report import entries
        from mutkern.selection import Catalogue, in_shard, select
        from mutkern.witness.survey import Survey

        project, changes = Project.read(as_list(mutate)), request.changes()
        known = {rule.name: rule for rule in load_rules(request.rules)}
        mutants = project.mutants(list(known.values()))
        whole = select(
            mutants, known, request.family, request.rule, request.sample, request.seed, request.stratify
        )
        if not whole:
            raise MutkernError(f"{', '.join(project.names.values())}: no mutants of these families and rules")
        problems = (
            [] if corpus is None else Catalogue.load(corpus, request.rules, tuple(project.names)).problems
        )
        surveys = [Survey(loaded, own, target, pool) for loaded, own in problems]
        parts = [(survey.bench.digest, file_digest(survey.store.path)) for survey in surveys]
        hashes = request.hashes(cache.digest(project.program.sources, parts)[:16])
        trials, baseline = _baseline(
            harness, pytest_args, project, target, pool, scratch, request.seed, request.timeout
        )
        files = [*baseline.files, *(named_files(harness) if isinstance(harness, Command) else ())]
        culprit = None
        if changes:
            folders = [] if isinstance(harness, Command) else [test.partition("::")[0] for test in harness]
            # A test that was deleted is among the changes, and not among the files.
            others = changes.edited_in(map(Path, (*folders, *request.rules, *as_list(corpus or ()))))
            culprit = changes.first_among({*files, *others, *request.rule_files} - project.names.keys())
            whole = whole if culprit else changes.touching(whole)
        own, environment = in_shard(whole, request.shard), entries.environment(target)
        checker = cache.digest(
            repr(harness) * isinstance(harness, Command), list(pytest_args), baseline.collected
        )
        with request.ledger(checker, hashes, environment) as ledger:
            ledger.depend_on(files, "")
            audit = LibraryAudit(trials, baseline, request.explain, ledger)
            results = audit.run(own, [m for m in mutants if m.benign and known[m.rule].calibrates])
            for survey in surveys:
                results = search_further(results, survey)
    given = [harness] if isinstance(harness, Command) else harness
    words = [word for each in given for word in command_words(each)]
    words += [word for file in project.names for word in ("--mutate", shown(file))]
    command = request.command(
        [*words, *(["--corpus", shown(corpus)] if corpus else [])], target.device, pytest_args
    )
    name = " ".join(
        without_paths(each.template) if isinstance(each, Command) else Path(each).name for each in given
    )
    settings: Json = {"checker": name, "corpus": corpus and Path(corpus).resolve().name, **request.settings}
    settings |= {"mutate": list(project.names.values()), "pytest_args": [*map(without_paths, pytest_args)]}
    head = {
        "environment": environment,
        "settings": settings,
        "provenance": provenance(command, project.root, hashes, [checker, *ledger.files_of("").values()]),
        "assumptions": [],
        "since": describe_since(changes, culprit),
        **entries.describe_originals([], project.root),
        **entries.describe_tests(baseline),
        "sources": entries.describe_sources([project.program], project.root),
        **request.describe_shard(whole, own, {}),
    }
    described = [entries.describe_tested(r, audit.verdicts[r.standing.mutant], project.root) for r in results]
    save(report := scores.assemble(head, described), request.out)
    return report


def draft_problems(
    tests: PathLike | Iterable[PathLike] | Command,
    mutate: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    pytest_args: Sequence[str] = (),
    device: str = "auto",
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Json:
    """Writes a corpus to `out`, with a problem for each function in `mutate` that the tests call."""
    with workers(device, jobs, progress) as (target, pool), cache.scratch() as scratch:
        from mutkern.library.draft import Draft, drafts
        from mutkern.library.project import Project

        project = Project.read(as_list(mutate))
        _, baseline = _baseline(tests, pytest_args, project, target, pool, scratch, 0, None)
        found = list(drafts(baseline.signatures(), project, Path(out).resolve()))
    left_out = dict(item for item in found if not isinstance(item, Draft))
    files = {
        Path(out, d.name, name): text for d in found if isinstance(d, Draft) for name, text in d.files.items()
    }
    if not files:
        reasons = "; ".join(f"{function}: {reason}" for function, reason in left_out.items())
        raise MutkernError(
            f"nothing to draft: {reasons or 'the tests call no function there that launches a kernel'}"
        )
    for path in files:
        if path.exists():
            raise MutkernError(f"{path} exists, and may hold your edits. Move it, or choose another --out")
    for path, text in files.items():
        write_atomically(path, text.encode())
    return {"problems": [str(path) for path in files if path.name == "problem.py"], "left_out": left_out}


def _baseline(
    tests: PathLike | Iterable[PathLike] | Command,
    pytest_args: Sequence[str],
    project: Project,
    target: Target,
    pool: LocalPool,
    scratch: Path,
    seed: int,
    timeout: float | None,
) -> tuple[Trials, Baseline]:
    from mutkern.library.baseline import Baseline, Harness, Trials
    from mutkern.library.command import CommandHarness
    from mutkern.library.plan import Plan

    harness: Harness
    if isinstance(tests, Command):
        harness = CommandHarness(tests)
    else:
        try:
            from mutkern.library.pytest_harness import Pytest
        except ImportError:
            raise MutkernError("auditing tests needs pytest 8 or later, installed beside mutkern") from None
        for test in as_list(tests):
            if not Path(test.partition("::")[0]).exists():
                raise MutkernError(f"{test}: no such file or folder")
        harness = Pytest((*as_list(tests), *pytest_args))
    trials = Trials(pool, harness, timeout)
    return trials, Baseline(trials, Plan(project, project.program, target, seed, scratch))
