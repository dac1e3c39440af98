"""Judges many candidates on a pool of workers."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mutkern.errors import MutkernError
from mutkern.model import CandidateVerdict, Obstacle
from mutkern.report.schema.verification import Verified
from mutkern.verification import jobs
from mutkern.verification.finding import Finding
from mutkern.verification.task import Task
from mutkern.workers.pool import Failure, Pool, Step


@dataclass(frozen=True)
class _Job:
    task: Task
    doubted: Finding | None = None  # the finding that this job is to confirm
    is_in_new_worker: bool = False


class Batch:
    """Takes each candidate from its search to its confirmation. Candidates may be added at any time."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._waiting = collections.deque[tuple[int, _Job]]()
        self._running: dict[int, _Job] = {}

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(self, index: int, task: Task) -> None:
        self._waiting.append((index, _Job(task)))

    def start_jobs(self) -> None:
        while self._waiting and len(self._running) < self._pool.size:
            index, job = self._waiting.popleft()
            self._running[index] = job
            step = (
                Step(jobs.confirm, (job.task, job.doubted))
                if job.doubted
                else Step(jobs.examine, (job.task,))
            )
            step = replace(step, environment=self._pool.environment_for(step.arguments))
            self._pool.start(index, step, job.is_in_new_worker)

    def finish(self, ended: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Finding | MutkernError]]:
        """Takes what the pool has collected, and yields the findings that are final."""
        for index, result in ended:
            job = self._running.pop(index)
            outcome = result if isinstance(result, MutkernError) else _after(job, result)
            if isinstance(outcome, _Job):
                self._waiting.appendleft((index, outcome))
            else:
                yield index, outcome


def _after(job: _Job, result: Any) -> Finding | _Job:
    result = result.fallback or result if isinstance(result, Failure) else result
    if not isinstance(result, Failure):
        assert isinstance(result, Finding)
        is_open = result.result.verdict is not CandidateVerdict.UNKNOWN and (result.witness or result.stray)
        # A witness counts only if it shows in a new process.
        return _Job(job.task, result, True) if is_open and not job.doubted else result
    if job.doubted:
        if job.doubted.witness is None:
            return job.doubted
        return job.doubted.unknown(f"its failure could not be repeated: {result.reason}", Obstacle.CANDIDATE)
    if not (result.is_timeout or job.is_in_new_worker):  # an earlier candidate may have damaged the worker
        return _Job(job.task, None, True)
    finding = Finding(Verified(candidate=job.task.name))
    if result.is_timeout:
        finding.result.seconds = job.task.rules.timeout
        return finding.unknown(f"it does not end within {job.task.rules.timeout:g} s", Obstacle.CANDIDATE)
    return finding.unknown(f"it ends its process, also a new one: {result.reason}", Obstacle.CANDIDATE)


def judge_all(tasks: Sequence[Task], pool: Pool) -> Iterator[tuple[int, Finding]]:
    """Yields each task's index and final finding."""
    batch = Batch(pool)
    for index, task in enumerate(tasks):
        batch.add(index, task)
    if tasks:
        pool.progress("Searching", 0, len(tasks))
    while batch:
        batch.start_jobs()
        for index, found in batch.finish(pool.collect()):
            if isinstance(found, MutkernError):
                raise found
            yield index, found
            pool.progress("Searching", len(tasks) - len(batch), len(tasks))
