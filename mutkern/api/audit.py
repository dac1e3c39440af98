"""Auditing checkers on a corpus."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mutkern import cache
from mutkern.api.common import Json, require_positive, workers
from mutkern.command import Command
from mutkern.errors import BaselineError, MutkernError
from mutkern.files import require_writable
from mutkern.workers.pool import Progress

if TYPE_CHECKING:
    from mutkern.device import Target
    from mutkern.selection import Corpus, PathLike


def run_audit(
    checker: PathLike | Command,
    corpus: Corpus,
    *,
    out: PathLike | None = None,
    device: str = "auto",
    jobs: int | None = None,
    family: str | Iterable[str] = (),
    rule: str | Iterable[str] = (),
    rules: PathLike | Iterable[PathLike] = (),
    sample: int | None = None,
    seed: int = 0,
    timeout: float | None = None,
    repeats: int = 1,
    explain: bool = True,
    progress: Progress | None = None,
) -> Json:
    """Runs a checker on every fault and control. Returns the report, and writes it to `out` if given."""
    selection = (family, rule, sample)
    (report,) = _audit(
        [checker], corpus, out, device, jobs, rules, selection, seed, timeout, repeats, explain, progress
    )
    if isinstance(report, BaselineError):
        raise report
    _write(report, out, "report.json")
    return report


def compare_checkers(
    checkers: Sequence[PathLike | Command],
    corpus: Corpus,
    *,
    out: PathLike | None = None,
    device: str = "auto",
    jobs: int | None = None,
    family: str | Iterable[str] = (),
    rule: str | Iterable[str] = (),
    rules: PathLike | Iterable[PathLike] = (),
    sample: int | None = None,
    seed: int = 0,
    timeout: float | None = None,
    repeats: int = 1,
    explain: bool = True,
    progress: Progress | None = None,
) -> Json:
    """Scores several checkers on the same faults. `out` gets comparison.json, and a folder for each report."""
    from mutkern.report.comparison import compare

    if not checkers or isinstance(checkers, str):
        raise MutkernError("checkers must be a list, and not empty")
    selection = (family, rule, sample)
    results = _audit(
        checkers, corpus, out, device, jobs, rules, selection, seed, timeout, repeats, explain, progress
    )
    named: dict[str, Json | BaselineError] = {}
    for checker, result in zip(checkers, results, strict=True):
        stem = "command" if isinstance(checker, Command) else Path(checker).stem
        names = (f"{stem}-{number}" if number > 1 else stem for number in range(1, len(checkers) + 1))
        named[next(name for name in names if name not in named)] = result
    reports = {name: result for name, result in named.items() if isinstance(result, dict)}
    unusable = {name: str(result).partition(": ")[2] for name, result in named.items() if name not in reports}
    if not reports:
        raise BaselineError("; ".join(f"{name}: {reason}" for name, reason in unusable.items()))
    for name, report in reports.items():
        _write(report, out, f"{name}/report.json")
    _write(comparison := compare(reports, unusable), out, "comparison.json")
    return comparison


def _write(report: Json, out: PathLike | None, name: str) -> None:
    from mutkern.report.data import write_json

    if out is not None:
        write_json(report, Path(out, name))


def _audit(
    checkers: Sequence[PathLike | Command],
    corpus: Corpus,
    out: PathLike | None,
    device: str,
    jobs: int | None,
    rules: PathLike | Iterable[PathLike],
    selection: tuple[str | Iterable[str], str | Iterable[str], int | None],
    seed: int,
    timeout: float | None,
    repeats: int,
    explain: bool,
    progress: Progress | None,
) -> list[Json | BaselineError]:
    family, rule, sample = selection
    require_positive(sample=sample, timeout=timeout, repeats=repeats)
    with cache.scratch() as scratch, workers(device, jobs, progress) as (target, pool):
        from mutkern.audit.run import Audit, Examinee
        from mutkern.report import data
        from mutkern.selection import Catalogue, as_list

        loaded = [_read_checker(checker, target, scratch) for checker in checkers]
        catalogue = Catalogue.load(corpus, rules)
        families, globs = as_list(family), as_list(rule)
        groups = catalogue.by_problem(catalogue.select(families, globs, sample, seed))
        if out is not None:
            require_writable(Path(out))
        work = Examinee.vouched_for(groups, target, pool)
        reports: list[Json | BaselineError] = []
        for given, checker in zip(checkers, loaded, strict=True):
            # A command's calls are made in another process, where they cannot be experimented on.
            explains = explain and not isinstance(given, Command)
            try:
                scored = Audit(checker, seed, timeout, repeats, scratch if explains else None).run(work)
            except BaselineError as error:
                reports.append(error)
                continue
            name = given.template if isinstance(given, Command) else checker.path.name
            settings = {"checker": name, "corpus": catalogue.root.name, "seed": seed, "family": families}
            settings |= {"rule": globs, "sample": sample, "repeats": repeats, "explain": explains}
            reports.append(
                data.audit_report(catalogue.root, target, settings, catalogue.assumptions, *scored)
            )
    return reports


def _read_checker(checker: PathLike | Command, target: Target, scratch: Path) -> Any:
    from mutkern.audit.checker import Checker
    from mutkern.library.command import CommandChecker, CommandHarness

    if not isinstance(checker, Command):
        return Checker.read(Path(checker))
    if "{solution}" not in checker.template:
        raise MutkernError("the command must say where the solution's file goes, with {solution}")
    return CommandChecker(CommandHarness(checker), target, scratch)
