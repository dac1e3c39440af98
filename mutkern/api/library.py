"""Auditing the tests of a library."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from mutkern.api.common import workers
from mutkern.api.request import Options, Request
from mutkern.command import Command
from mutkern.errors import MutkernError
from mutkern.files import Json, PathLike, as_list, write_atomically
from mutkern.model import VARIATIONS
from mutkern.report.schema import to_json
from mutkern.scripts import require_tests
from mutkern.workers.pool import Progress

if TYPE_CHECKING:
    from mutkern.audit.checker import Checker

Tests = PathLike | Iterable[PathLike] | Command


def audit_library(
    tests: Tests,
    mutate: PathLike | Iterable[PathLike],
    *,
    corpus: PathLike | None = None,
    pytest_args: Sequence[str] = (),
    precision: str | None = None,
    variations: int = VARIATIONS,
    legal: Mapping[str, str] | None = None,
    build: str | None = None,
    **options: Unpack[Options],
) -> Json:
    """Mutates the kernels and launch code in the files `mutate`, and runs the tests that reach each mutant.

    Survivors then meet up to `variations` variations of the tests, within the limits that `legal` sets for
    each name. With a `corpus`, they are also searched for witnesses in its problems' legal domains.
    `precision` names the least precise arithmetic that counts as correct, such as "bfloat16". `build` is the
    shell command that builds a project with nvcc. It runs once, in a copy of the working folder.
    """
    request = Request.of(options)
    if variations < 0:
        raise MutkernError(f"variations must be 0 or more, not {variations}")
    if request.ray:
        raise MutkernError("--ray does not go with --mutate")
    mutate = as_list(mutate)
    # The subject has better messages for what else can be wrong, but it must import torch first.
    if missing := [file for file in mutate if not Path(file).exists()]:
        raise MutkernError(f"{missing[0]}: No such file or directory")
    if isinstance(tests, Command):
        request.require_no_reuse()
    else:
        require_tests(tests := as_list(tests))
    with workers(request.device, request.jobs, request.progress) as (target, pool):
        from mutkern.api.session import Session
        from mutkern.subjects.library.subject import LibrarySubject

        subject = LibrarySubject(
            as_list(mutate), request.rules, corpus, precision, variations, legal, build=build, out=request.out
        )
        (session := Session({"": checker_for(tests, pytest_args)}, subject, request)).run(target, pool)
    return to_json(session.save())


def checker_for(tests: Tests, pytest_args: Sequence[str]) -> Checker:
    from mutkern.checkers.command import CommandChecker

    if isinstance(tests, Command):
        return CommandChecker(tests)
    try:
        from mutkern.checkers.pytest_run import PytestChecker
    except ImportError:
        raise MutkernError("auditing tests needs pytest 8 or later, installed beside mutkern") from None
    return PytestChecker(as_list(tests), pytest_args)


def draft_problems(
    tests: Tests,
    mutate: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    pytest_args: Sequence[str] = (),
    device: str = "auto",
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Json:
    """Writes a corpus to `out`, with a problem for each function in `mutate` that the tests call."""
    with workers(device, jobs, progress) as (target, pool):
        from mutkern.audit.checker import Trial
        from mutkern.audit.trials import Trials
        from mutkern.subjects.library.baseline import Baseline
        from mutkern.subjects.library.draft import draft_all
        from mutkern.subjects.library.signatures import record_signatures
        from mutkern.subjects.library.sources import read_sources

        program = read_sources(as_list(mutate))
        baseline = Baseline(Trials(pool, checker_for(tests, pytest_args)), Trial(program, target, 0))
        files, left_out = draft_all(record_signatures(baseline), program, Path(out))
    if not files:
        reasons = "; ".join(f"{function}: {reason}" for function, reason in left_out.items())
        reasons = reasons or "the tests call no function there that launches a kernel"
        raise MutkernError(f"nothing to draft: {reasons}")
    for path in files:
        if path.exists():
            raise MutkernError(f"{path} exists, and may hold your edits. Move it, or choose another --out")
    for path, text in files.items():
        write_atomically(path, text.encode())
    return {"problems": [str(path) for path in files if path.name == "problem.py"], "left_out": left_out}
