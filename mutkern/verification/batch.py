"""Judges many candidates on a pool of workers."""

from collections.abc import Iterator, Sequence
from typing import Any

from mutkern.model import CandidateVerdict
from mutkern.report.schema.verification import Verified
from mutkern.verification import jobs
from mutkern.verification.finding import Finding
from mutkern.verification.task import Task
from mutkern.workers.pool import Failure, Pool


def judge_all(tasks: Sequence[Task], pool: Pool) -> Iterator[tuple[int, Finding]]:
    """Yields each task's index and final finding. A witness counts only if it shows in a new process."""
    doubted: list[tuple[int, Finding]] = []
    for index, found in pool.stream("Searching", jobs.examine, [(task,) for task in tasks], retries=False):
        finding = as_finding(tasks[index], found)
        if finding.result.verdict is not CandidateVerdict.UNKNOWN and (finding.witness or finding.stray):
            doubted.append((index, finding))
        else:
            yield index, finding
    work = [(tasks[index], finding) for index, finding in doubted]
    for number, found in pool.stream("Confirming", jobs.confirm, work, disposable=True, retries=False):
        index, earlier = doubted[number]
        if isinstance(found, Failure):
            found = (
                earlier.unknown(f"its failure could not be repeated: {found.reason}")
                if earlier.witness
                else earlier
            )
        yield index, found


def as_finding(task: Task, found: Any) -> Finding:
    if isinstance(found, Failure):
        return Finding(Verified(candidate=task.name)).unknown(f"it could not be judged: {found.reason}")
    assert isinstance(found, Finding)
    return found
