"""Auditing the tests of a library."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Unpack

from mutkern import cache
from mutkern.api.common import workers
from mutkern.api.request import Options, Request
from mutkern.command import Command
from mutkern.errors import MutkernError
from mutkern.files import Json, PathLike, as_list, write_atomically
from mutkern.report.output import save
from mutkern.report.schema import to_json
from mutkern.workers.pool import Progress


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
    request = Request.of(options)
    if request.repeats > 1 or request.ray:
        raise MutkernError(f"--{'ray' if request.ray else 'repeats'} does not go with --mutate")
    with (
        workers(request.device, request.jobs, request.progress) as (target, pool),
        cache.scratch() as scratch,
    ):
        from mutkern.api.library_session import LibrarySession

        report = LibrarySession(tests, mutate, corpus, pytest_args, request).run(target, pool, scratch)
    save(report, request.out)
    return to_json(report)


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
        from mutkern.api.library_session import harness_for
        from mutkern.library.baseline import Baseline, Trials
        from mutkern.library.draft import Draft, drafts
        from mutkern.library.plan import Plan
        from mutkern.library.project import Project

        project = Project.read(as_list(mutate))
        trials = Trials(pool, harness_for(tests, pytest_args), None)
        baseline = Baseline(trials, Plan(project, project.program, target, 0, scratch))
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
