"""Repeats a candidate's failure in a new process, makes its input small, and shows what went wrong where."""

import contextlib
import time
from collections.abc import Callable

import msgspec
import torch

from mutkern.corpus import parameters
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import Recipe, TensorFill
from mutkern.device.base import RunOptions
from mutkern.device.runner import MIN_STEP_LIMIT, Runner
from mutkern.model import SEVERE, UNBOUNDED, FaultKind
from mutkern.report.schema.verification import CandidateWitness, InputSummary, Place, WorstElement, as_number
from mutkern.verification import benchmark, declared, isolation, reproducer
from mutkern.verification.benchmark_runs import BenchmarkRuns
from mutkern.verification.finding import Finding
from mutkern.verification.judge import CandidateJudge
from mutkern.verification.own_inputs import OwnInput
from mutkern.verification.task import Task
from mutkern.witness.judge import Judgement
from mutkern.witness.measure import LARGEST, MEASURES, distances
from mutkern.witness.observe import observe
from mutkern.witness.shrink import descend
from mutkern.workers.checkpoint import Checkpoint

_ATTEMPTS = 4  # a race does not show in every run
_NOT_REPEATED = "it failed once ({}), but not again in a new process"


def gather(checkpoint: Checkpoint, task: Task, finding: Finding, deadline: float) -> None:
    if finding.witness is not None and task.text.count("Config(") > 1:
        finding.note("Of its autotuning configurations, the first that fits was used.")
    if isinstance(finding.witness, OwnInput):
        return _on_own_input(checkpoint, task, finding, finding.witness)
    judge = benchmark.judge_for(task, finding.fitted) if finding.fitted else declared.judge_for(task)
    if finding.witness is None:
        assert finding.stray is not None
        _locate_on(judge, finding, finding.stray)
        return finding.note("It reads outside its tensors, although no output showed that.")
    witness = finding.witness
    if finding.result.kind is not FaultKind.NO_KERNEL:
        if (shown := _smallest(checkpoint, judge, witness, deadline)) is None:
            finding.unknown(_NOT_REPEATED.format(finding.result.detail))
            return None
        witness, judgement = shown
        finding.result.symptom, finding.result.detail = judgement.symptom, judgement.detail
    sizes = dict(finding.fitted.fit.sizes) if finding.fitted else {}
    finding.result.witness = msgspec.convert(witness.to_json() | {"sizes": sizes}, CandidateWitness)
    return checkpoint.get_or_run("shown", lambda: _show(judge, task, finding, witness))


def _smallest(
    checkpoint: Checkpoint, judge: CandidateJudge, witness: Recipe, deadline: float
) -> tuple[Recipe, Judgement] | None:
    def check(recipe: Recipe, quick: bool, attempt: int = 0) -> Judgement:
        return checkpoint.get_or_run(
            (recipe, quick, attempt), lambda: judge.check(judge.new_runner(), recipe, quick=quick)
        )

    attempts = (check(witness, False, attempt) for attempt in range(_ATTEMPTS))
    if (first := next((judgement for judgement in attempts if judgement.symptom), None)) is None:
        return None

    def shows(recipe: Recipe, quick: bool = True) -> bool:
        found = check(recipe, quick)
        return found.symptom == first.symptom and (found.severity > SEVERE) == (first.severity > SEVERE)

    # Random values are more convincing than zeros, so those are the plainest here.
    smallest = descend(
        judge.problem, witness, lambda r: time.monotonic() < deadline and shows(r), [TensorFill()]
    )
    return (smallest, check(smallest, False)) if shows(smallest, quick=False) else (witness, first)


def _show(judge: CandidateJudge, task: Task, finding: Finding, recipe: Recipe) -> None:
    form, case, result = judge.problem.form(recipe.choices), judge.case(recipe), finding.result
    assert case is not None
    tensors = zip(form.inputs, judge.inputs.pristine(recipe), strict=True)
    result.inputs = [InputSummary.of(name, x) for name, x in tensors]
    (runner := judge.new_runner(recipe)).calls = []
    seen = observe(runner, judge.inputs, recipe, case.expected)
    limits = [UNBOUNDED] * MEASURES * len(case.expected)
    if not judge.device.is_broken():
        limits = [min(limit, UNBOUNDED) for limit in judge.limits(recipe, seen)]
    for i, (name, actual, wanted) in enumerate(zip(form.outputs, seen.outputs, case.expected, strict=False)):
        if wanted.numel():
            worst = distances(actual, wanted).argmax()
            element = WorstElement(
                name=name,
                index=[int(n) for n in torch.unravel_index(worst, wanted.shape)] if wanted.ndim else [],
                expected=as_number(float(wanted.flatten()[worst])),
                actual=as_number(float(actual.flatten()[worst])),
                error=min(seen.errors[MEASURES * i + LARGEST], UNBOUNDED) if seen.errors else None,
                limit=limits[MEASURES * i + LARGEST],
            )
            result.outputs.append(element)
    if task.rules.keeps_files:
        finding.files = reproducer.for_recipe(finding, judge, recipe, runner.calls or [], limits)
    if result.kind is not FaultKind.NO_KERNEL:
        _locate_on(judge, finding, recipe)


def _on_own_input(checkpoint: Checkpoint, task: Task, finding: Finding, given: OwnInput) -> None:
    own, result = BenchmarkRuns(checkpoint, task).own_inputs, finding.result
    attempts = (checkpoint.get_or_run(attempt, lambda: own.run(given)) for attempt in range(_ATTEMPTS))
    is_due = result.kind is FaultKind.NO_KERNEL
    if (outcome := next((outcome for outcome in attempts if outcome.symptom or is_due), None)) is None:
        finding.unknown(_NOT_REPEATED.format(result.detail))
        return
    if outcome.symptom:
        result.symptom, result.detail = outcome.symptom, outcome.detail
    result.inputs, result.outputs = outcome.inputs, outcome.outputs
    names = [x.name for x in outcome.inputs]
    result.witness = CandidateWitness(
        dims={},
        tensors={names[i]: {"low": low, "high": high} for i, (low, high) in given.ranges.items()},
        seed=given.seed,
        schedule="ordinary",
        parameters=given.parameters or msgspec.UNSET,
        sizes=dict(given.sizes),
        get_inputs=True,
    )
    if task.rules.keeps_files:
        finding.files = reproducer.for_own_input(finding, own.solution(given), outcome)
    if task.target.device == "cpu":
        with parameters.using(given.parameters):
            options = RunOptions(sanitize=True, step_limit=MIN_STEP_LIMIT)
            _locate(finding, own.solution(given), lambda runner: runner(own.tensors(given), options))


def _locate_on(judge: CandidateJudge, finding: Finding, recipe: Recipe) -> None:
    if judge.device.is_simulated and (case := judge.case(recipe)):
        _locate(
            finding,
            judge.setting.program,
            lambda runner: observe(runner, judge.inputs, recipe, case.expected, step_limit=MIN_STEP_LIMIT),
        )


def _locate(finding: Finding, program: Program, call: Callable[[Runner], object]) -> None:
    from mutkern.device.locate import locate  # it loads Numba, which an audit's controller does not need

    def guarded(runner: Runner) -> None:
        with contextlib.suppress(SystemExit), isolation.guarded(isolation.Changes()):
            call(runner)

    finding.result.places = [
        Place(
            kind=d.kind, file=str(d.file), line=d.line, text=d.text, detail=d.detail, other_line=d.other_line
        )
        for d in locate(program, guarded)
    ]
