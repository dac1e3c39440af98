"""What workers do for an audit: one run of the checker, and what is to be learnt from it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from mutkern import cache
from mutkern.audit.checker import Checker, Verdict
from mutkern.audit.coverage import Coverage
from mutkern.audit.evidence import Evidence, Exposure, weigh_answers
from mutkern.audit.recording import Recorder
from mutkern.corpus.program import Program
from mutkern.device.base import Trace
from mutkern.errors import MutkernError
from mutkern.witness.bench import Bench
from mutkern.witness.judge import Judge
from mutkern.witness.measure import UNBOUNDED


@dataclass(frozen=True)
class Run:
    verdict: Verdict
    evidence: Evidence = field(default_factory=Evidence)
    coverage: Coverage = field(default_factory=Coverage)  # of a run on an original, as is the next
    inputs: str = ""  # equal for two runs that made the same calls


def run_on_original(bench: Bench, checker: Checker, program: Program, seed: int, folder: Path | None) -> Run:
    judge, coverage, marks = bench.judge(), Coverage(), list[str]()
    recorder = Recorder(judge.problem, folder) if folder else None

    def watch(number: int, inputs: list[torch.Tensor]) -> Callable[[Any, Trace], None] | None:
        coverage.add_call(judge.problem, inputs)
        with torch._C.DisableTorchFunction():
            marks.extend(repr((x.shape, x.flatten()[:64].tolist())) for x in inputs)
        return recorder.watch(number, inputs) if recorder else None

    verdict = checker.run(judge, program, seed, watch)
    return Run(verdict, _evidence(judge, program, recorder, verdict, False), coverage, cache.digest(marks))


def run_on_variant(
    bench: Bench, checker: Checker, program: Program, seed: int, folder: Path | None, is_fault: bool
) -> Run:
    """With a `folder`, the calls are recorded, and those behind a miss are saved there."""
    judge = bench.judge()
    recorder = Recorder(judge.problem, folder) if folder else None
    verdict = checker.run(judge, program, seed, recorder.watch if recorder else None)
    return Run(verdict, _evidence(judge, program, recorder, verdict, is_fault))


def _evidence(
    judge: Judge, program: Program, recorder: Recorder | None, verdict: Verdict, is_fault: bool
) -> Evidence:
    if recorder is None:
        return Evidence()
    if verdict.kernel_failed:
        return Evidence(UNBOUNDED, Exposure(0, "crash") if is_fault else None)
    try:
        return weigh_answers(
            judge, program, recorder, is_fault, keep=is_fault and verdict.outcome == "accepted"
        )
    except (MutkernError, MemoryError):  # the reference need not work outside the legal domain
        return Evidence()
