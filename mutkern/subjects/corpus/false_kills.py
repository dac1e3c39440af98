"""Finds by experiment why a checker rejected a correct variant. This is a worker's job."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from mutkern.audit import arrays
from mutkern.audit.blame import Diagnosis
from mutkern.audit.checker import Checker, Trial
from mutkern.audit.events import Events, Outcome
from mutkern.audit.recorder import RecordedCall
from mutkern.audit.trials import run_trial
from mutkern.corpus import parameters
from mutkern.corpus.forms import Form
from mutkern.device.arguments import copy_of
from mutkern.device.base import KernelHang, RunOptions, cannot_judge
from mutkern.errors import MutkernError
from mutkern.model import UNBOUNDED, Aspect, Cause
from mutkern.report.schema import Remedy
from mutkern.subjects.corpus.analysis import AnsweredCall
from mutkern.subjects.corpus.calls import ProblemCalls
from mutkern.subjects.corpus.coverage import coverage_of
from mutkern.testing.accuracy import assert_accurate, reference_outputs
from mutkern.witness.judge import MARGIN
from mutkern.witness.measure import allclose_tolerance
from mutkern.witness.observe import copy_outputs
from mutkern.witness.reference import widened


@dataclass(frozen=True)
class _Answers:
    """What the control, the original and the reference made of one input. None stands for a failure."""

    key: str
    form: Form
    inputs: list[torch.Tensor]
    control: tuple[torch.Tensor, ...] | None
    original: tuple[torch.Tensor, ...]
    exact: tuple[torch.Tensor, ...] | None
    parameters: str

    @property
    def differing(self) -> list[str]:
        """The outputs in which the control differs from the original."""
        if self.control is None or len(self.control) != len(self.original):
            return list(self.form.outputs)
        pairs = zip(self.form.outputs, self.control, self.original, strict=False)
        return [name for name, a, b in pairs if arrays.exact_digest([a]) != arrays.exact_digest([b])]

    @property
    def with_other_ties(self) -> list[torch.Tensor]:
        """The original's outputs, but the control's for those that have several right answers."""
        triples = zip(self.form.outputs.values(), self.control or (), self.original, strict=False)
        return [other if spec.compare_by else own for spec, other, own in triples]

    @property
    def illegal(self) -> str:
        """The tensor or dimension that is outside the legal domain, if any is."""
        reached = coverage_of(self.form, self.inputs)
        dims = [n for n, sizes in reached.sizes.items() if {*map(self.form.dims[n].nearest, sizes)} != sizes]
        return next(iter([*dims, *(name for name, x in reached.tensors.items() if x.outside)]), "")

    def error(self, outputs: tuple[torch.Tensor, ...] | None) -> float:
        if (
            outputs is None
            or self.exact is None
            or [y.shape for y in outputs] != [y.shape for y in self.exact]
        ):
            return UNBOUNDED
        return max(map(allclose_tolerance, outputs, (y.double() for y in self.exact)), default=0.0)

    @property
    def is_accurate(self) -> bool:
        try:
            with parameters.using(self.parameters):
                assert_accurate(self.form, self.inputs, self.control or ())
        except (AssertionError, ValueError):
            return False
        return True


def blame_false_kill(
    checker: Checker, trial: Trial, calls_in: Callable[[Events], Iterable[AnsweredCall]]
) -> Diagnosis | None:
    """A checker stops at its first rejection, so its calls are taken from a run on the original."""
    assert trial.context and isinstance(trial.recording, ProblemCalls)
    recording = trial.recording
    unchanged = replace(trial, mutant=None, recording=replace(recording))
    run, events = run_trial(checker, unchanged)
    calls: list[_Answers] = []
    for answered in calls_in(events):
        with parameters.using(answered.input.parameters):
            calls += filter(None, [_answers(trial, answered)])
    outcomes = [run.verdict.outcome]
    differing = [call for call in calls if call.differing]
    if not differing:
        return Diagnosis(Cause.OTHER, Aspect.NONE) if calls else None
    legal = [call for call in calls if not call.illegal]
    noise = max((max(call.error(call.control), call.error(call.original)) for call in legal), default=0.0)
    is_accurate = bool(legal) and all(call.is_accurate for call in legal)
    for call in differing:
        error = call.error(call.control)
        if call.illegal and (error >= UNBOUNDED or error > MARGIN * max(noise, call.error(call.original))):
            return Diagnosis(
                Cause.ILLEGAL_INPUT, Aspect.NONE, call.illegal, remedy=Remedy() if is_accurate else None
            )

    def rejects(answers: Mapping[str, Sequence[torch.Tensor] | None]) -> bool:
        replaced = _OtherAnswers(recording.names, recording.scalars, answers, interface=recording.interface)
        outcomes.append(run_trial(checker, replace(unchanged, recording=replaced))[0].verdict.outcome)
        return outcomes[-1] is Outcome.REJECTED

    tied = [name for call in differing for name in call.differing if call.form.outputs[name].compare_by]
    if tied and rejects({call.key: call.with_other_ties for call in differing}):
        found = Diagnosis(Cause.TIES, Aspect.NONE, tied[0], remedy=Remedy() if is_accurate else None)
    else:
        noise = max(noise, calls[0].form.precision.epsilon, *(call.error(call.control) for call in differing))
        is_noisy = rejects({call.key: call.exact for call in calls})
        remedy = Remedy(noise=noise) if noise < UNBOUNDED and not tied else None
        found = Diagnosis(Cause.NOISY_REFERENCE if is_noisy else Cause.ROUNDING, Aspect.NONE, remedy=remedy)
    return None if Outcome.INVALID in outcomes else found


def _answers(trial: Trial, call: AnsweredCall) -> _Answers | None:
    assert trial.context
    judge, inputs = trial.context.judge(), call.input.tensors()
    form, own, control, exact = judge.problem.form(call.input.choices), [*map(copy_of, inputs)], None, None
    if call.answer.symptom:
        return None
    try:
        result, _ = judge.runner(trial.program)(own, RunOptions(seed=trial.seed + 1), form)
        control = (
            outputs if isinstance(outputs := copy_outputs(form.outputs_of(own, result)), tuple) else None
        )
    except (Exception, KernelHang) as error:
        if cannot_judge(error):
            raise
    with contextlib.suppress(
        MutkernError, ValueError, RuntimeError, IndexError
    ):  # it may refuse illegal input
        exact = reference_outputs(form, widened(inputs))
    return _Answers(call.key, form, inputs, control, call.answer.outputs, exact, call.input.parameters)


@dataclass
class _OtherAnswers(ProblemCalls):
    """Replaces the outputs of calls by their keys, and rounds the new ones to the outputs' dtypes."""

    answers: Mapping[str, Sequence[torch.Tensor] | None]

    def on_call(self, call: RecordedCall, events: Events) -> None:
        outputs = arrays.tensors_in(self.result_of(call), "result") if call.error is None else ()
        for (_, output), answer in zip(outputs, self.answers.get(call.key) or (), strict=False):
            output.data.copy_(answer)
