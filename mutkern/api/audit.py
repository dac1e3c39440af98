"""Auditing checkers on a corpus."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from mutkern import cache_size
from mutkern.api.common import cluster, unique_name, workers
from mutkern.api.request import Options, Request
from mutkern.command import Command
from mutkern.errors import MutkernError
from mutkern.files import Json, PathLike
from mutkern.report.schema import to_json
from mutkern.scripts import read_checker, require_first_imports

if TYPE_CHECKING:
    from mutkern.api.session import Session
    from mutkern.audit.checker import Checker
    from mutkern.imported.convert import Converted
    from mutkern.selection import Corpus
    from mutkern.workers.pool import Pool


def run_audit(checker: PathLike | Command, corpus: Corpus, **options: Unpack[Options]) -> Json:
    """Runs a checker on every fault and control. Returns the report, and writes it to `out` if given."""
    return to_json(_audit({"": checker}, corpus, Request.of(options)).save())


def compare_checkers(
    checkers: Sequence[PathLike | Command], corpus: Corpus, **options: Unpack[Options]
) -> Json:
    """Scores several checkers on the same faults. `out` gets the comparison, and a folder for each report."""
    if not checkers or isinstance(checkers, str):
        raise MutkernError("checkers must be a list, and not empty")
    request, named = Request.of(options), dict[str, PathLike | Command]()
    for checker in checkers:
        stem = "command" if isinstance(checker, Command) else Path(checker).stem
        named[unique_name(stem, named)] = checker
    return to_json(_audit(named, corpus, request).save())


def _audit(checkers: dict[str, PathLike | Command], corpus: Corpus, request: Request) -> Session:
    def new_session(screened: Corpus | Converted, pool: Pool | None = None) -> Session:
        from mutkern.api.session import Session
        from mutkern.subjects.corpus.subject import CorpusSubject

        named = {name: _read(checker) for name, checker in checkers.items()}
        return Session(named, CorpusSubject(screened, request.rules, pool), request)

    for checker in checkers.values():
        if isinstance(checker, Command):
            request.require_no_reuse()
            if "{solution}" not in checker.template:
                raise MutkernError("the command must say where the solution's file goes, with {solution}")
        else:
            path, text = read_checker(Path(checker))
            if request.ray is None:  # the nodes of a cluster have packages of their own
                require_first_imports(path, text)
    if request.ray is None:
        with workers(request.device, request.jobs, request.progress) as (target, pool):
            from mutkern.verification.screening import screen

            (session := new_session(screen(corpus, target, pool), pool)).run(target, pool)
        return session
    if any(isinstance(checker, Command) for checker in checkers.values()):
        raise MutkernError("a command's files cannot be sent to a Ray cluster. Use --shard to spread it out")
    with cache_size.in_use():
        from mutkern.imported.convert import as_settings, is_kernelbench
        from mutkern.verification.screening import screen

        on_cluster = functools.partial(cluster, request.ray, request.device, request.jobs, request.progress)
        screened: Corpus | Converted = corpus
        if is_kernelbench(as_settings(corpus)):  # the folders that the nodes need follow from the screening
            with on_cluster(()) as opened:
                screened = screen(corpus, *opened)
        with on_cluster((session := new_session(screened)).folders) as opened:
            session.run(*opened)
    return session


def _read(checker: PathLike | Command) -> Checker:
    if isinstance(checker, Command):
        from mutkern.checkers.command import CommandChecker  # this loads the simulator, which takes 100 MB

        return CommandChecker(checker)
    from mutkern.checkers.function import FunctionChecker

    return FunctionChecker.read(Path(checker))
