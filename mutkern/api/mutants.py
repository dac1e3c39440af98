"""Looking at single mutants, of a corpus or of a library."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mutkern.api.common import workers
from mutkern.api.library import Tests, checker_for
from mutkern.api.request import Request
from mutkern.errors import MutkernError
from mutkern.files import Json, PathLike, as_list, require_writable
from mutkern.model import VARIATIONS
from mutkern.report.schema import Gap, to_json

if TYPE_CHECKING:
    from mutkern.audit.subject import Subject
    from mutkern.device import Target
    from mutkern.mutate.mutants import Mutant
    from mutkern.selection import Corpus
    from mutkern.workers.pool import Pool

Paths = PathLike | Iterable[PathLike]


def list_mutants(
    corpus: Corpus | None = None,
    *,
    mutate: Paths = (),
    precision: str | None = None,
    build: str | None = None,
    family: str | Iterable[str] = (),
    rule: str | Iterable[str] = (),
    rules: Paths = (),
) -> list[Json]:
    """Lists every mutant and control of a corpus, or of a library's files `mutate`, without compiling any."""
    return _listed(_subject(corpus, mutate, rules, precision, build=build), family, rule)


def list_with_gaps(
    family: Iterable[str],
    rule: Iterable[str],
    rules: Paths,
    corpus: Corpus | None = None,
    mutate: Paths = (),
    precision: str | None = None,
    build: str | None = None,
) -> tuple[list[Json], list[Gap]]:
    """What `mutkern list` shows: the result of `list_mutants`, and the code that has no mutant."""
    from mutkern.report.entries import describe_regions

    subject = _subject(corpus, mutate, rules, precision, build=build)
    return _listed(subject, family, rule), describe_regions(subject.gaps(subject.programs), subject.root)


def _listed(subject: Subject, family: str | Iterable[str], rule: str | Iterable[str]) -> list[Json]:
    from mutkern.report.entries import describe_mutant
    from mutkern.selection import select

    chosen = select(subject.mutants, subject.rules, as_list(family), as_list(rule), None, 0)
    return [to_json(describe_mutant(mutant, subject.root)) for mutant in chosen]


def show_mutant(
    id: str,
    corpus: Corpus | None = None,
    *,
    mutate: Paths = (),
    precision: str | None = None,
    build: str | None = None,
    rules: Paths = (),
) -> Json:
    """Describes one mutant, with its rule's summary, its whole edited file and its stored witnesses."""
    from mutkern.selection import find

    subject = _subject(corpus, mutate, rules, precision, build=build)
    mutant = find(subject.mutants, id, subject.name)
    source = dict(mutant.program.sources)[mutant.file]
    return _describe(mutant, subject) | {"source": source, "witnesses": subject.stored_witnesses(mutant)}


def replay(
    id: str,
    corpus: Corpus | None = None,
    *,
    tests: Tests = (),
    mutate: Paths = (),
    pytest_args: Sequence[str] = (),
    precision: str | None = None,
    variations: int = VARIATIONS,
    legal: Mapping[str, str] | None = None,
    build: str | None = None,
    device: str = "auto",
    rules: Paths = (),
    shrink: bool = True,
    export: PathLike | None = None,
) -> Json:
    """Runs one mutant, and compares its outputs with the expected ones.

    A mutant of a corpus runs on its witness, made small, or else on the input that came closest. `export` is
    a file for those tensors. A mutant of a library's files `mutate` runs under the `tests` that reach it.
    """
    path = None if export is None else Path(export).absolute()
    if path is not None:
        require_writable(path.parent)
    if as_list(mutate) and (path or not tests):
        raise MutkernError("to replay a library's mutant, name its tests. --export is for a corpus")
    with workers(device, None if tests else 1, None) as (target, pool):
        from mutkern.api.session import Session
        from mutkern.report.entries import environment
        from mutkern.selection import find
        from mutkern.subjects.corpus.subject import CorpusSubject
        from mutkern.subjects.library.subject import describe_replay

        subject = _subject(
            corpus, mutate, rules, precision, (target, pool), variations=variations, legal=legal, build=build
        )
        mutant = find(subject.mutants, id, subject.name)
        if isinstance(subject, CorpusSubject):
            result = subject.replay(mutant, target, pool, shrink, path)
        else:
            session = Session({"": checker_for(tests, pytest_args)}, subject, Request.of({"rules": rules}))
            session.chosen = [mutant]
            session.run(target, pool)
            if session.unusable:
                raise session.unusable[""]
            result = to_json(session.reports[""].entries[0]) | describe_replay(session.results[""][0])
    return result | _describe(mutant, subject) | {"environment": to_json(environment(target))}


def _subject(
    corpus: Corpus | None,
    mutate: Paths,
    rules: Paths,
    precision: str | None,
    opened: tuple[Target, Pool] | None = None,
    **search: Any,
) -> Subject:
    from mutkern.imported.settings import Imported
    from mutkern.subjects.corpus.subject import CorpusSubject
    from mutkern.subjects.library.subject import LibrarySubject
    from mutkern.verification.screening import screen, screened_earlier

    if (files := as_list(mutate)) and not isinstance(corpus, Imported):
        return LibrarySubject(files, as_list(rules), corpus, precision, **search, writes_patch=False)
    if corpus is None or files or precision or search.get("build"):
        raise MutkernError(
            "name a corpus, or a library's files with --mutate. --precision and --build need --mutate"
        )
    return CorpusSubject(
        screen(corpus, *opened, retries=False) if opened else screened_earlier(corpus), rules
    )


def _describe(mutant: Mutant, subject: Subject) -> Json:
    from mutkern.report.entries import describe_mutant

    return to_json(describe_mutant(mutant, subject.root)) | {"summary": subject.rules[mutant.rule].summary}
