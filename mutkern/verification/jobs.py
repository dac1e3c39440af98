"""The jobs that workers do for one candidate. Whatever goes wrong in them makes it `unknown`."""

import contextlib
import copy
import gc
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from mutkern.device import any_broken
from mutkern.device.base import cannot_judge
from mutkern.device.interop import host_build
from mutkern.errors import Halted, MutkernError, describe
from mutkern.model import CandidateVerdict, Obstacle
from mutkern.report.schema.verification import Verified
from mutkern.verification import declared, evidence, isolation
from mutkern.verification.benchmark import Examination
from mutkern.verification.finding import Finding
from mutkern.verification.task import Benchmark, Task
from mutkern.workers.checkpoint import Checkpoint
from mutkern.workers.pool import Step

_SEARCH_SHARE, _STATED_SHARE = 0.7, 0.9  # of the time limit, by which these stages end


def warm_up() -> None:
    """Does in the fork server what would cost each worker seconds: the imports for tensors without memory."""
    with torch.no_grad(), torch.device("meta"):
        torch.nn.functional.gelu(torch.nn.Conv1d(1, 1, 1)(torch.rand(1, 1, 1))).add(1).softmax(0)
    gc.freeze()


def examine(task: Task) -> Any:
    """Returns a `Finding`, or a step towards one."""
    return _step(
        Checkpoint(any_broken), _examine, task, Finding(Verified(candidate=task.name)), time.monotonic()
    )


def fit(task: Task) -> Any:
    """Like `examine`, but for a solution that is to be audited, and so without the stated size."""
    return _step(Checkpoint(any_broken), _fit, task, Finding(Verified(candidate=task.name)), time.monotonic())


def confirm(task: Task, finding: Finding) -> Any:
    """Runs a witness again, makes it small, and explains it. This must be the first job of its worker."""
    return _step(Checkpoint(any_broken), _confirm, task, finding, time.monotonic())


def _step(
    checkpoint: Checkpoint, function: Any, task: Task, finding: Finding, start: float, fallback: Any = None
) -> Step:
    step: Step = checkpoint.step(function, task, finding, start, fallback=fallback)
    return replace(step, timeout=max(1.0, task.rules.timeout - (time.monotonic() - start)))


@contextlib.contextmanager
def _working_on(finding: Finding) -> Iterator[None]:
    start, built = time.monotonic(), host_build.seconds_spent()
    try:
        with isolation.one_candidate(), warnings.catch_warnings(action="ignore"):
            yield
    except Halted:
        raise
    except Exception as error:
        is_ours = not (isinstance(error, MutkernError) or cannot_judge(error))
        finding.unknown(f"mutkern failed on it: {describe(error)}" if is_ours else describe(error))
    finally:
        finding.result.seconds += time.monotonic() - start
        finding.result.build_seconds += host_build.seconds_spent() - built


def _fit(checkpoint: Checkpoint, task: Task, given: Finding, start: float) -> Finding:
    with _working_on(finding := copy.deepcopy(given)):
        deadline = start + _SEARCH_SHARE * task.rules.timeout
        if not isinstance(task.problem, Benchmark):
            return declared.examine(task, finding, deadline)
        Examination(checkpoint, task, finding, deadline).search_reduced()
    return finding


def _examine(checkpoint: Checkpoint, task: Task, given: Finding, start: float) -> Finding | Step:
    finding = _fit(checkpoint, task, given, start)
    is_open = finding.result.verdict is not CandidateVerdict.UNKNOWN and not (
        finding.is_settled and finding.fitted is None
    )
    if not (isinstance(task.problem, Benchmark) and is_open):
        return finding
    unfinished = copy.deepcopy(finding)
    unfinished.note("At the stated size, it did not end within the time limit, or ended its process.")
    if not finding.result.inputs_tried:
        unfinished.unknown(
            "it works at no reduced size, and gave no answer at the stated one", Obstacle.CANDIDATE
        )
    return _step(checkpoint, _at_stated_size, task, finding, start, unfinished)


def _at_stated_size(checkpoint: Checkpoint, task: Task, given: Finding, start: float) -> Finding:
    with _working_on(finding := copy.deepcopy(given)):
        deadline = start + _STATED_SHARE * task.rules.timeout
        Examination(checkpoint, task, finding, deadline).try_stated_size()
        if not (finding.result.inputs_tried or finding.is_settled):
            finding.unknown("no input could tell right from wrong")
    return finding


def _confirm(checkpoint: Checkpoint, task: Task, given: Finding, start: float) -> Finding:
    with _working_on(finding := copy.deepcopy(given)):
        evidence.gather(checkpoint, task, finding, start + _SEARCH_SHARE * task.rules.timeout)
    return finding
