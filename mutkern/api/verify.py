"""Judging given kernels."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from mutkern import cache, cache_size
from mutkern.api.common import (
    cluster,
    own_version,
    require_one_of,
    require_positive,
    require_shard_and_resume,
    start_worker,
    workers,
)
from mutkern.audit.resume_log import CODE, ResumeLog
from mutkern.device import Target
from mutkern.files import Json, PathLike, require_writable, write_atomically, write_json
from mutkern.model import PRECISIONS, Obstacle
from mutkern.report.schema import Environment, to_json
from mutkern.report.schema.verification import FILE, Verification, Verified, VerifiedShard
from mutkern.workers.pool import Pool, Progress

if TYPE_CHECKING:
    from mutkern.imported.settings import Imported
    from mutkern.selection import Corpus
    from mutkern.verification.finding import Finding
    from mutkern.verification.intake import Entry
    from mutkern.verification.task import Rules

REPRODUCERS = "reproducers"


def verify(
    candidates: PathLike | Iterable[PathLike],
    corpus: Corpus | None = None,
    *,
    reference: PathLike | Imported | None = None,
    problem: str | None = None,
    out: PathLike | None = None,
    require_kernel: bool = False,
    precision: str | None = None,
    budget: int | None = None,
    timeout: float = 300.0,
    device: str = "auto",
    jobs: int | None = None,
    shard: tuple[int, int] | None = None,
    resume: bool = False,
    ray: str | None = None,
    progress: Progress | None = None,
) -> Json:
    """Searches the legal inputs of a problem for one on which each candidate is wrong.

    The problem is one of a `corpus`, or the KernelBench file `reference`. A candidate is a file, a folder of
    them, or source text, and `reference` may be source text too. Returns what `out` gets as verify.json.
    """
    require_positive(budget=budget, timeout=timeout)
    require_one_of("precision", precision or "float32", PRECISIONS)
    require_shard_and_resume(shard, resume, out)
    folder = None if out is None else Path(out)
    if folder:
        require_writable(folder)
        (folder / FILE).unlink(missing_ok=True)  # a run that fails must not leave an earlier verdict current
    with contextlib.ExitStack() as stack:
        stack.enter_context(cache_size.in_use())
        # The workers start while this process imports torch.
        opened = None if ray else stack.enter_context(workers(device, jobs, progress))
        from mutkern.verification.intake import folders_of, read_entries
        from mutkern.verification.task import Rules

        every = read_entries(candidates, corpus, reference, problem)
        entries = every[shard[0] - 1 :: shard[1]] if shard else every
        target, pool = opened or stack.enter_context(
            cluster(str(ray), device, jobs, progress, folders_of(entries))
        )
        rules = Rules(require_kernel, budget, precision, timeout, keeps_files=folder is not None)
        environment = environment_of(target, pool)
        identity = {"an option": repr(rules), "the device": [environment.hardware], **environment.versions}
        with ResumeLog(folder).open(identity | {CODE: own_version()}, resume) as log:
            results = judge_entries(entries, rules, target, pool, log, folder)
    own = _shard_of(every, rules, *shard) if shard else msgspec.UNSET
    data = to_json(Verification(environment=environment, results=results, shard=own))
    if folder:
        write_json(folder / FILE, data)
    return data


def _shard_of(entries: Sequence[Entry], rules: Rules, index: int, count: int) -> VerifiedShard:
    hashes = {
        "candidates or their problems": cache.digest([(entry.name, entry.key) for entry in entries]),
        "options": cache.digest(repr(rules)),
        "version of mutkern": own_version(),
    }
    return VerifiedShard(index=index, count=count, candidates=len(entries), hashes=hashes)


def environment_of(target: Target, pool: Pool) -> Environment:
    from mutkern.verification.jobs import warm_up
    from mutkern.workers.local import LocalPool

    if isinstance(pool, LocalPool):
        pool.prepare(warm_up, is_harmless=True)
    return start_worker(target, pool)


def judge_entries(
    entries: Sequence[Entry], rules: Rules, target: Target, pool: Pool, log: ResumeLog, out: Path | None
) -> list[Verified]:
    from mutkern.verification.batch import judge_all
    from mutkern.verification.screening import remember
    from mutkern.verification.task import Task

    results: dict[int, Verified] = {}
    tasks: dict[int, Task] = {}
    for index, entry in enumerate(entries):
        if entry.program is None or entry.problem is None:
            results[index] = entry.rejected()
        elif (earlier := log.get(entry.key)) is not None and _is_lasting(earlier, out):
            results[index] = msgspec.convert(earlier, Verified)
        else:
            tasks[index] = Task(entry.name, entry.program, entry.problem, rules, target)
    indices = list(tasks)
    for number, finding in judge_all(list(tasks.values()), pool):
        results[indices[number]] = result = finding.result
        remember(tasks[indices[number]], finding)
        result.seconds, result.build_seconds = round(result.seconds, 3), round(result.build_seconds, 3)
        if out is not None and finding.files:
            result.reproducer = _write_reproducer(out, entries[indices[number]], finding)
        log.put(entries[indices[number]].key, to_json(result))
    return [add_message(results[index]) for index in range(len(entries))]


def add_message(result: Verified) -> Verified:
    from mutkern.report.verification import message

    result.detail = result.detail.replace(f"{Path.cwd()}/", "")
    result.message = message(result)
    return result


def _is_lasting(earlier: Json, out: Path | None) -> bool:
    is_lost = out and earlier["reproducer"] and not (out / earlier["reproducer"]).exists()
    return earlier["obstacle"] != Obstacle.MACHINE and not is_lost


def _write_reproducer(out: Path, entry: Entry, finding: Finding) -> str:
    from mutkern.verification.reproducer import SCRIPT

    stem = re.sub(r"[^\w-]", "", Path(entry.name).stem, flags=re.ASCII)[:80]
    folder = Path(REPRODUCERS, f"{stem}-{entry.key[:6]}")
    for name, data in finding.files.items():
        write_atomically(out / folder / name, data)
    return str(folder / SCRIPT)
