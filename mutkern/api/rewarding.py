"""Judges models' replies on workers that last between calls. `mutkern.reward` is its public face."""

import atexit
import contextlib
import functools
import os
import re
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path

from mutkern.api.common import workers
from mutkern.api.verify import add_message, environment_of
from mutkern.device import Target
from mutkern.errors import IncompleteError, MachineError
from mutkern.files import PathLike, bundled
from mutkern.imported import kernelbench
from mutkern.imported.settings import Imported
from mutkern.report.schema.verification import Verified
from mutkern.verification import intake
from mutkern.verification.finding import Finding
from mutkern.verification.replies import Reply, code_in
from mutkern.verification.service import Service
from mutkern.verification.task import Rules, Task
from mutkern.workers.local import LocalPool

_NAME = "candidate.py"


class _Process:
    """What the threads of one process share. A forked process must not use its parent's workers."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.services: dict[tuple[str, int | None], Service] = {}


_process = _Process()
os.register_at_fork(after_in_child=functools.partial(_Process.__init__, _process))


@atexit.register
def stop_workers() -> None:
    while _process.services:
        _process.services.popitem()[1].close()


def judge_replies(
    replies: Sequence[Reply],
    problems: Sequence[PathLike | Imported],
    rules: Rules,
    device: str,
    jobs: int | None,
) -> list[Verified]:
    with _process.lock:  # loading a problem changes sys.path for a moment
        entries = [_entry(reply, problem) for reply, problem in zip(replies, problems, strict=True)]
        if (device, jobs) not in _process.services:
            _process.services[device, jobs] = Service(functools.partial(_warm_workers, device, jobs))
        service = _process.services[device, jobs]
    pending = [
        service.submit(functools.partial(Task, _NAME, entry.program, entry.problem, rules))
        if entry.program and entry.problem
        else entry.rejected()
        for entry in entries
    ]
    return [add_message(_result(each) if isinstance(each, Future) else each) for each in pending]


@contextlib.contextmanager
def _warm_workers(device: str, jobs: int | None) -> Iterator[tuple[Target, LocalPool]]:
    with workers(device, jobs, None) as (target, pool):
        environment_of(target, pool)
        yield target, pool


def _result(future: Future[Finding]) -> Verified:
    try:
        return future.result().result
    except (IncompleteError, MachineError) as error:
        return Finding(Verified(candidate=_NAME)).unknown(str(error)).result


def _entry(reply: Reply, problem: PathLike | Imported) -> intake.Entry:
    find, definition, name = _finder(problem) if isinstance(problem, Imported) else _kept_finder(str(problem))
    if (code := code_in(reply, definition)) is None:
        return intake.Entry(_NAME, error=f"the answer has no code that defines {name}")
    entry = intake.read_entry(code, find)
    return intake.Entry(_NAME, entry.program, entry.problem, error=entry.error)


def _finder(problem: str | Imported) -> tuple[intake.Finder, re.Pattern[str], str]:
    settings = problem if isinstance(problem, Imported) else Imported(problem)
    if intake.is_source_text(settings.path) or Path(settings.path).suffix == ".py":
        return intake.benchmark_finder(settings), kernelbench.SOLUTION, "ModelNew"
    corpus, _, name = str(settings.path).partition("/")
    if not Path(settings.path).exists() and corpus.isidentifier() and (bundled("corpora") / corpus).is_dir():
        problem = str(bundled("corpora") / corpus / name)
    return intake.corpus_finder(problem, None, is_one=True), intake.DEFINES_KERNEL, "kernel"


_kept_finder = functools.lru_cache(maxsize=1024)(_finder)
