"""The options that every kind of audit has, and the parts of a report that record them."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from mutkern import cache
from mutkern.api.common import own_version, require_positive
from mutkern.audit.resume_log import ResumeLog
from mutkern.command import Command
from mutkern.errors import MutkernError
from mutkern.files import Json, PathLike, as_list, bundled, file_digest, require_writable
from mutkern.report.privacy import from_here, shown, without_paths
from mutkern.workers.pool import Progress

if TYPE_CHECKING:
    from mutkern.changes import Changes
    from mutkern.mutate.mutants import Mutant


class Options(TypedDict, total=False):
    """docs/report.md describes them."""

    out: PathLike | None
    device: str
    jobs: int | None
    family: str | Iterable[str]
    rule: str | Iterable[str]
    rules: PathLike | Iterable[PathLike]
    sample: int | None
    stratify: bool
    seed: int
    since: str | None
    shard: tuple[int, int] | None
    resume: bool
    ray: str | None
    timeout: float | None
    repeats: int
    explain: bool
    progress: Progress | None


@dataclass(frozen=True)
class Request:
    family: list[str]
    rule: list[str]
    rules: list[str]
    out: PathLike | None = None
    device: str = "auto"
    jobs: int | None = None
    sample: int | None = None
    stratify: bool = False
    seed: int = 0
    since: str | None = None
    shard: tuple[int, int] | None = None
    resume: bool = False
    ray: str | None = None
    timeout: float | None = None
    repeats: int = 1
    explain: bool = True
    progress: Progress | None = None

    @classmethod
    def of(cls, options: Options) -> Request:
        if unknown := options.keys() - {field.name for field in fields(cls)}:
            raise TypeError(f"an audit has no option {min(unknown)!r}")
        given: Json = dict(options)
        given |= {key: as_list(given.get(key, ())) for key in ("family", "rule", "rules")}
        request = cls(**given)
        require_positive(sample=request.sample, timeout=request.timeout, repeats=request.repeats)
        if request.shard and not 1 <= request.shard[0] <= request.shard[1]:
            raise MutkernError("there is no shard {}/{}: K counts from 1 to N".format(*request.shard))
        if request.resume and request.out is None:
            raise MutkernError("resume needs out, the folder of the run to go on with")
        if request.out is not None:
            require_writable(Path(request.out))
        return request

    @property
    def rule_files(self) -> list[Path]:
        return [
            path for folder in (bundled("rules"), *map(Path, self.rules)) for path in folder.rglob("*.toml")
        ]

    @property
    def settings(self) -> Json:
        names = ("seed", "family", "rule", "sample", "stratify", "since", "repeats", "explain")
        return {name: getattr(self, name) for name in names} | {"shard": self.shard and list(self.shard)}

    def changes(self) -> Changes | None:
        from mutkern.changes import Changes

        return None if self.since is None else Changes(self.since)

    def hashes(self, corpus: str | None) -> Json:
        rules = sorted((path.parent.name, path.name, file_digest(path)) for path in self.rule_files)
        return {"corpus": corpus, "rules": cache.digest(rules)[:16], "mutkern": own_version()}

    def log(
        self, checker: object, hashes: Json, environment: Json
    ) -> contextlib.AbstractContextManager[ResumeLog]:
        identity = {"the checker": checker, "the corpus": hashes["corpus"], "a rule": hashes["rules"]}
        identity |= {f"--{name}": value for name, value in self.settings.items()}
        identity |= {"the device": [environment["hardware"], environment["architecture"]]}
        identity |= {"mutkern": hashes["mutkern"], **environment["versions"]}
        return ResumeLog(None if self.out is None else Path(self.out)).open(identity, self.resume)

    def command(self, subject: Sequence[str], device: str, last: Sequence[str] = ()) -> str:
        """One that gives the same report. How the work was spread out or resumed is no part of it."""
        values: Json = {"device": device, "rules": [*map(shown, self.rules)], **self.settings}
        values["shard"] = self.shard and "{}/{}".format(*self.shard)
        usual = {field.name: field.default for field in fields(self)}
        words = ["mutkern", "audit", *subject]
        for name, value in values.items():
            if isinstance(value, bool):
                words += [f"--{name}" if value else f"--no-{name}"] * (value != usual[name])
            elif value != usual[name]:
                words += [
                    w
                    for item in (value if isinstance(value, list) else [value])
                    for w in (f"--{name}", str(item))
                ]
        return shlex.join([*words, *(["--", *map(without_paths, last)] if last else [])])

    def describe_shard(
        self, whole: Sequence[Mutant], own: Sequence[Mutant], codes: Mapping[str, str]
    ) -> Json:
        ids = [[mutant.id for mutant in mutants] for mutants in (whole, own)]
        return (
            {"shard": {"whole": cache.digest(ids[0])[:16], "ids": ids[1], "codes": codes}}
            if self.shard
            else {}
        )


def command_words(checker: PathLike | Command) -> list[str]:
    if not isinstance(checker, Command):
        path, separator, test = str(checker).partition("::")
        return [shown(path) + separator + test]
    given = {
        "--command": without_paths(checker.template),
        "--accept": checker.accept,
        "--reject": checker.reject,
    }
    return [word for pair in given.items() if pair[1] for word in (pair[0], str(pair[1]))]


def provenance(command: str, root: Path, hashes: Json, checker: Iterable[str]) -> Json:
    """`checker` has the digests of its parts."""
    own = cache.digest(sorted(checker))[:16]
    return {"command": command, "folder": from_here(root), "hashes": {"checker": own, **hashes}}


def describe_since(changes: Changes | None, culprit: Path | None) -> Json | None:
    return {"commit": changes.commit, "everything": culprit and shown(culprit)} if changes else None
