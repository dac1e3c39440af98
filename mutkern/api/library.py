"""Auditing the tests of a library."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mutkern import cache
from mutkern.api.common import Json, require_positive, workers
from mutkern.command import Command
from mutkern.errors import MutkernError
from mutkern.files import require_writable, write_atomically
from mutkern.workers.pool import Pool, Progress

if TYPE_CHECKING:
    from mutkern.device import Target
    from mutkern.library.baseline import Baseline, Trials
    from mutkern.library.project import Project
    from mutkern.selection import PathLike


def audit_library(
    tests: PathLike | Iterable[PathLike] | Command,
    mutate: PathLike | Iterable[PathLike],
    *,
    corpus: PathLike | None = None,
    pytest_args: Sequence[str] = (),
    out: PathLike | None = None,
    device: str = "auto",
    jobs: int | None = None,
    family: str | Iterable[str] = (),
    rule: str | Iterable[str] = (),
    rules: PathLike | Iterable[PathLike] = (),
    sample: int | None = None,
    seed: int = 0,
    timeout: float | None = None,
    explain: bool = True,
    progress: Progress | None = None,
) -> Json:
    """Mutates the kernels and launch code in the files `mutate`, and runs the tests that reach each mutant.

    With a `corpus`, survivors are also searched for witnesses in its problems' legal domains.
    """
    require_positive(sample=sample, timeout=timeout)
    with cache.scratch() as scratch, workers(device, jobs, progress) as (target, pool):
        from mutkern.library.project import Project
        from mutkern.library.run import LibraryAudit
        from mutkern.library.with_corpus import search_further
        from mutkern.mutate.rule_files import load_rules
        from mutkern.report import data, library
        from mutkern.selection import Catalogue, as_list, select
        from mutkern.witness.survey import Survey

        project, known = Project.read(as_list(mutate)), {r.name: r for r in load_rules(as_list(rules))}
        mutants, families, globs = project.mutants(list(known.values())), as_list(family), as_list(rule)
        if not (chosen := select(mutants, known, families, globs, sample, seed)):
            raise MutkernError(f"{', '.join(project.names.values())}: no mutants of these families and rules")
        problems = Catalogue.load(corpus, rules, tuple(project.names)).problems if corpus is not None else []
        if out is not None:
            require_writable(Path(out))
        trials, baseline = _baseline(tests, pytest_args, project, target, pool, scratch, seed, timeout)
        audit = LibraryAudit(trials, baseline, explain)
        results = audit.run(chosen, [m for m in mutants if m.benign and known[m.rule].calibrates])
        for loaded, own in problems:
            results = search_further(results, Survey(loaded, own, target, pool))
    name = (
        tests.template if isinstance(tests, Command) else " ".join(Path(test).name for test in as_list(tests))
    )
    settings: Json = {"checker": name, "corpus": corpus and Path(corpus).resolve().name, "seed": seed}
    settings |= {"mutate": list(project.names.values()), "pytest_args": list(pytest_args), "family": families}
    settings |= {"rule": globs, "sample": sample, "repeats": 1, "explain": explain}
    report = data.audit_report(project.root, target, settings, [], [], results)
    library.add_library(report, audit)
    if out is not None:
        data.write_json(report, Path(out, "report.json"))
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
    with cache.scratch() as scratch, workers(device, jobs, progress) as (target, pool):
        from mutkern.library.draft import Draft, drafts
        from mutkern.library.project import Project
        from mutkern.selection import as_list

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
    pool: Pool,
    scratch: Path,
    seed: int,
    timeout: float | None,
) -> tuple[Trials, Baseline]:
    from mutkern.library.baseline import Baseline, Harness, Trials
    from mutkern.library.command import CommandHarness
    from mutkern.library.plan import Plan
    from mutkern.selection import as_list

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
