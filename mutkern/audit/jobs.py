"""What workers do for an audit: one run of the checker, and what is to be learnt from it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from mutkern import cache
from mutkern.audit.cause import Cause
from mutkern.audit.checker import Checker, Verdict
from mutkern.audit.coverage import Coverage
from mutkern.audit.evidence import Evidence, weigh_answers
from mutkern.audit.explain import explain
from mutkern.audit.recording import Recorder
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import Recipe
from mutkern.device import any_broken
from mutkern.device.base import TooLarge, Trace
from mutkern.errors import MachineError, MutkernError
from mutkern.mutate.mutants import Mutant
from mutkern.witness.context import ProblemContext
from mutkern.witness.judge import Judge
from mutkern.workers.checkpoint import Checkpoint
from mutkern.workers.pool import Step


@dataclass(frozen=True, slots=True)
class Run:
    verdict: Verdict
    error: float | None = None  # as in `Evidence`
    exposed: str | None = None  # a fault's symptom on the checker's own inputs
    cause: Cause | None = None
    coverage: Coverage | None = None  # of a run on an original, as is the next
    inputs: str = ""  # equal for two runs that made the same calls

    def to_json(self) -> list[Any]:
        verdict: dict[str, Any] = asdict(self.verdict) | {"files": []}
        cause, coverage = self.cause and asdict(self.cause), self.coverage and self.coverage.to_json()
        return [verdict, self.error, self.exposed, cause, coverage, self.inputs]

    @classmethod
    def from_json(cls, data: list[Any]) -> Run:
        verdict, error, exposed, cause, coverage, inputs = data
        cause, coverage = cause and Cause.from_json(cause), coverage and Coverage.from_json(coverage)
        return cls(Verdict(**verdict | {"files": ()}), error, exposed, cause, coverage, inputs)


def run_on_original(
    context: ProblemContext, checker: Checker, program: Program, seed: int, folder: Path | None
) -> Run | TooLarge:
    judge, coverage, marks = context.judge(), Coverage(), list[str]()
    recorder = Recorder(judge.problem, folder) if folder else None

    def watch(number: int, inputs: list[torch.Tensor]) -> Callable[[Any, Trace], None] | None:
        coverage.add_call(judge.problem, inputs)
        with torch._C.DisableTorchFunction():
            marks.extend(repr((x.shape, x.flatten()[:64].tolist())) for x in inputs)
        return recorder.watch(number, inputs) if recorder else None

    try:
        verdict = checker.run(judge, program, seed, watch)
    except TooLarge as error:
        return error
    evidence = _evidence(context, judge, program, recorder, verdict, False)
    return Run(verdict, evidence.error, coverage=coverage, inputs=cache.digest(marks))


def run_on_variant(
    context: ProblemContext,
    checker: Checker,
    mutant: Mutant,
    seed: int,
    folder: Path | None,
    witness: Recipe | None,
) -> Run | Step:
    """A fault has a `witness`. With a `folder` the calls are recorded, and a miss is explained."""
    judge, program = context.judge(), mutant.program
    recorder = Recorder(judge.problem, folder) if folder and not mutant.races_the_recorder else None
    verdict = checker.run(judge, program, seed, recorder.watch if recorder else None)
    evidence = _evidence(context, judge, program, recorder, verdict, witness is not None)
    run = Run(verdict, evidence.error, evidence.exposure.symptom if evidence.exposure else None)
    if not (folder and witness and verdict.outcome == "accepted"):
        return run
    arguments = (run, context, checker, seed, mutant, witness, evidence)
    step: Step = Checkpoint(any_broken).step(_with_cause, *arguments, fallback=run)
    return step


def _with_cause(checkpoint: Checkpoint, run: Run, *arguments: Any) -> Run:
    return replace(run, cause=explain(checkpoint, *arguments))


def _evidence(
    context: ProblemContext,
    judge: Judge,
    program: Program,
    recorder: Recorder | None,
    verdict: Verdict,
    is_fault: bool,
) -> Evidence:
    if recorder is None:
        return Evidence()
    if verdict.kernel_failed:
        return Evidence.of_failure(is_fault)
    try:
        keep = is_fault and verdict.outcome == "accepted"
        return weigh_answers(context.cache_key, judge, program, recorder, is_fault, keep)
    except MachineError:
        raise
    except (MutkernError, MemoryError):  # the reference need not work outside the legal domain
        return Evidence()
