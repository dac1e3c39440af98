"""The options that every kind of audit has, and the parts of a report that record them."""

from __future__ import annotations

import contextlib
import math
import shlex
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TypedDict

from mutkern import cache
from mutkern.api.common import own_version, require_positive, require_shard_and_resume
from mutkern.audit.resume_log import CODE, RULES, ResumeLog
from mutkern.errors import MutkernError
from mutkern.files import Json, PathLike, as_list, bundled, file_digest, require_writable
from mutkern.report import earlier
from mutkern.report.privacy import shown
from mutkern.report.schema import Environment
from mutkern.workers.pool import Progress

_SELECTION = ("family", "rule", "sample", "stratify", "since", "shard")


class Options(TypedDict, total=False):
    """The keyword arguments of every audit. docs/report.md describes them."""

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
    incremental: bool
    within: float | None
    ray: str | None
    timeout: float | None
    repeats: int
    explain: bool
    baseline: PathLike | Json | None
    progress: Progress | None
    interim: Callable[[Json], None] | None


@dataclass(frozen=True)
class Request:
    """The `Options` of one audit, checked and with their defaults."""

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
    incremental: bool = False
    within: float | None = None
    ray: str | None = None
    timeout: float | None = None
    repeats: int = 1
    explain: bool = True
    baseline: PathLike | Json | None = None
    progress: Progress | None = None
    interim: Callable[[Json], None] | None = None

    started: float = field(default_factory=time.monotonic)

    @classmethod
    def of(cls, options: Options) -> Request:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"an audit has no option {min(unknown)!r}")
        given: Json = dict(options)
        given |= {key: as_list(given.get(key, ())) for key in ("family", "rule", "rules")}
        request = cls(**given)
        if request.out is not None:
            earlier.supersede(Path(request.out))
        require_positive(sample=request.sample, timeout=request.timeout, repeats=request.repeats)
        require_positive(within=request.within)
        if request.within and request.shard:
            raise MutkernError("--within does not go with --shard, since the shards would not add up")
        if request.incremental and request.out is None:
            raise MutkernError("incremental needs out, the folder of the earlier run")
        require_shard_and_resume(request.shard, request.resume, request.out)
        if request.out is not None:
            require_writable(Path(request.out))
        return request

    def require_no_reuse(self) -> None:
        if self.incremental:
            raise MutkernError(
                "--incremental does not go with --command: mutkern cannot see all that it reads"
            )

    @property
    def deadline(self) -> float:
        return self.started + (self.within or math.inf)

    @property
    def rule_files(self) -> list[Path]:
        folders = (bundled("rules"), *map(Path, self.rules))
        return [path for folder in folders for path in folder.rglob("*.toml")]

    @property
    def settings(self) -> Json:
        names = ("seed", "family", "rule", "sample", "stratify", "since", "repeats", "explain")
        return {name: getattr(self, name) for name in names} | {"shard": self.shard and list(self.shard)}

    def hashes(self, corpus: str | None) -> Json:
        rules = sorted((path.parent.name, path.name, file_digest(path)) for path in self.rule_files)
        return {"corpus": corpus, "rules": cache.digest(rules)[:16], "mutkern": own_version()}

    def log(
        self, checker: object, hashes: Json, environment: Environment, keys_hold_sources: bool
    ) -> contextlib.AbstractContextManager[ResumeLog]:
        identity = {"the checker": checker, "the corpus": hashes["corpus"], RULES: hashes["rules"]}
        identity |= {f"--{name}": value for name, value in self.settings.items()}
        identity |= {"the device": [environment.hardware, environment.architecture]}
        identity |= {**environment.versions, CODE: hashes["mutkern"]}
        may_change = {f"--{name}" for name in _SELECTION} | (
            {"the corpus", RULES} if keys_hold_sources else set()
        )
        log = ResumeLog(None if self.out is None else Path(self.out), remembers=bool(self.within))
        return log.open(identity, self.resume, may_change if self.incremental else None)

    def command(self, subject: Sequence[str], device: str, last: Sequence[str] = ()) -> str:
        """Writes a command that gives the same report. How the work was shared out or resumed is left out."""
        values: Json = {"device": device, "rules": [*map(shown, self.rules)], **self.settings}
        values["shard"] = self.shard and "{}/{}".format(*self.shard)
        usual = {own.name: own.default for own in fields(self)}
        words = ["mutkern", *subject]
        for name, value in values.items():
            if isinstance(value, bool):
                words += [f"--{name}" if value else f"--no-{name}"] * (value != usual[name])
            elif value != usual[name]:
                items = value if isinstance(value, list) else [value]
                words += [word for item in items for word in (f"--{name}", str(item))]
        return shlex.join([*words, *(["--", *last] if last else [])])
