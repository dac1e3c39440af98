"""Turns the recorded calls of one trial into an error, a symptom and, for a wrong verdict, a cause."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from msgspec import structs

from mutkern.audit import arrays
from mutkern.audit.checker import Checker, Trial
from mutkern.audit.coverage import Coverage
from mutkern.audit.events import Events, Outcome
from mutkern.audit.trials import Run
from mutkern.corpus import parameters
from mutkern.corpus.forms import form_of_call
from mutkern.corpus.recipe import Recipe
from mutkern.device import any_broken
from mutkern.device.arguments import copy_of
from mutkern.device.base import KernelCrash, KernelHang, RunOptions
from mutkern.errors import MachineError, MutkernError
from mutkern.model import OBSERVED, UNBOUNDED, Symptom
from mutkern.subjects.corpus.analysis import AnsweredCall, CallAnalysis, WrongCall, analyse_calls
from mutkern.subjects.corpus.calls import CallCopied, CallRaised, CallTooLarge, CopiedCalls
from mutkern.subjects.corpus.causes import blame_checker, blame_inputs, stricter_comparison
from mutkern.subjects.corpus.coverage import coverage_of
from mutkern.subjects.corpus.false_kills import blame_false_kill
from mutkern.subjects.corpus.inputs import RecordedInput, dims_of, loaded_inputs
from mutkern.witness.context import ProblemContext
from mutkern.witness.judge import MAX_NOISE
from mutkern.witness.observe import check_form, copy_outputs
from mutkern.workers.checkpoint import Checkpoint
from mutkern.workers.pool import Step


@dataclass
class CorpusRecording(CopiedCalls):
    """What is recorded of a trial of a declared problem."""

    context: ProblemContext = field(repr=False)
    folder: Path | None = field(repr=False)  # for the inputs of a miss. Without one, nothing is explained
    witness: Recipe | None  # a fault has one
    is_in_worker: bool  # so the problem is at hand as the calls are made
    # A command may build a model with other weights than the reference has. Its answers then say nothing,
    # and the variant is run again on the same inputs.
    runs_again: bool = False

    def coverage_of(
        self, inputs: Mapping[str, torch.Tensor], arguments: Mapping[str, Any]
    ) -> Coverage | None:
        if not self.is_in_worker:
            return None
        return coverage_of(arrays.form_of(self.context.judge().problem, arguments), [*inputs.values()])

    def analyse(self, checker: Checker, trial: Trial, events: Events, run: Run) -> Run | Step:
        if self.folder is None:
            return run
        is_miss = self.witness is not None and run.verdict.outcome is Outcome.ACCEPTED
        calls = list(self._answered_calls(events, self.folder))
        for call in calls if self.covers_inputs and not self.is_in_worker else ():
            seen = coverage_of(self.context.judge().problem.form(call.input.choices), call.input.tensors())
            run.coverage.setdefault("", Coverage()).merge(seen)
        if events.of(CallRaised):
            analysis = CallAnalysis(UNBOUNDED, WrongCall("", Symptom.CRASH) if self.witness else None)
        else:
            answers = list(self._run_again(trial, calls, is_miss)) if self.runs_again else calls
            analysis = self._analysis(trial, answers)
            disagrees = not (trial.mutant or self.is_in_worker) and (analysis.error or 0) > MAX_NOISE
            if self.runs_again or disagrees or events.of(CallTooLarge):
                analysis = replace(analysis, error=None)
        run.error, run.exposed = analysis.error, analysis.wrong_call.symptom if analysis.wrong_call else None
        bare = replace(trial, recording=replace(self))  # without the copies
        is_false_kill = trial.mutant and trial.mutant.benign and run.verdict.outcome is Outcome.REJECTED
        if is_false_kill and not (self.runs_again or run.verdict.cannot_run):
            return Step(_with_false_kill, (run, checker, bare), fallback=run)
        if not is_miss:
            return run
        by_key = {call.input.key: call.input for call in calls}
        # The input of a wrong call comes first.
        keys = dict.fromkeys([analysis.wrong_call.input if analysis.wrong_call else "", *analysis.inputs])
        for recorded in (inputs := [by_key[key] for key in keys if key]):
            recorded.save()
        arguments = (run, checker, bare, self.witness, analysis.wrong_call, inputs)
        step: Step = Checkpoint(any_broken).step(_with_cause, *arguments, fallback=run)
        return step

    def _answered_calls(self, events: Events, folder: Path) -> Iterator[AnsweredCall]:
        loaded_inputs.clear()
        problem, numbers = self.context.judge().problem, dict[str, int]()
        for call in events.of(CallCopied):
            with contextlib.suppress(TypeError):  # a command called another function
                form = form_of_call(problem, {name: x.dtype for name, x in call.inputs.items()}, call.labels)
                inputs = arrays.to_tensors(form, call.inputs)
                loaded_inputs[call.input_key] = inputs
                dims, number = dims_of(form, inputs), numbers.setdefault(call.input_key, 1 + len(numbers))
                kind = call.parameters if parameters.kinds_of(problem) else ""
                recorded = RecordedInput(
                    call.input_key, tuple(dims.items()), folder, form.chosen, number, kind
                )
                answer = check_form(problem, recorded.recipe, call.outputs, call.trace, call.changed)
                yield AnsweredCall(call.key, recorded, answer, call.mark)

    def _run_again(self, trial: Trial, calls: list[AnsweredCall], is_miss: bool) -> Iterator[AnsweredCall]:
        judge = self.context.judge()
        with contextlib.suppress(KernelCrash, KernelHang):
            for call in calls if is_miss else ():
                form, inputs = judge.problem.form(call.input.choices), [*map(copy_of, call.input.tensors())]
                result, trace = judge.runner(trial.program)(inputs, RunOptions(), form)
                answer = check_form(
                    form, call.input.recipe, copy_outputs(form.outputs_of(inputs, result)), trace, []
                )
                yield replace(call, answer=answer, mark=(*call.mark, "again"))

    def _analysis(self, trial: Trial, calls: list[AnsweredCall]) -> CallAnalysis:
        try:
            return analyse_calls(self.context, trial.program, calls, self.witness is not None)
        except MachineError:
            raise
        except (MutkernError, MemoryError):  # the reference need not work outside the legal domain
            return CallAnalysis()


def _with_cause(
    checkpoint: Checkpoint,
    run: Run,
    checker: Checker,
    trial: Trial,
    witness: Recipe,
    wrong_call: WrongCall | None,
    inputs: Sequence[RecordedInput],
) -> Run:
    if wrong_call is None:
        return structs.replace(run, cause=blame_inputs(checkpoint, trial, witness, inputs))
    cause = checkpoint.get_or_run("cause", lambda: blame_checker(checker, trial, wrong_call))
    if cause and cause.aspect not in OBSERVED:
        cause = replace(cause, remedy=stricter_comparison(checkpoint, trial, witness, inputs))
    return structs.replace(run, cause=cause)


def _with_false_kill(run: Run, checker: Checker, trial: Trial) -> Run:
    assert isinstance(trial.recording, CorpusRecording) and trial.recording.folder
    recording, folder = trial.recording, trial.recording.folder
    cause = blame_false_kill(checker, trial, lambda events: recording._answered_calls(events, folder))
    return structs.replace(run, cause=cause)
