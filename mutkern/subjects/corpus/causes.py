"""Finds by experiment why a checker missed one fault of a declared problem. This is a worker's job."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import torch

from mutkern import cache
from mutkern.audit import arrays
from mutkern.audit.blame import Corruption, Diagnosis, blame_comparison
from mutkern.audit.checker import Checker, Trial
from mutkern.audit.events import Events, Outcome
from mutkern.audit.recorder import RecordedCall
from mutkern.audit.trials import run_trial
from mutkern.corpus.recipe import Recipe
from mutkern.model import Aspect, Cause
from mutkern.mutate.rule import SECOND_STREAM
from mutkern.report.schema import Remedy
from mutkern.subjects.corpus.analysis import LARGE_RECORDING, WrongCall
from mutkern.subjects.corpus.bisect_input import InputBisector
from mutkern.subjects.corpus.calls import ProblemCalls
from mutkern.subjects.corpus.inputs import RecordedInput
from mutkern.subjects.corpus.remedy_search import RemedySearch
from mutkern.subjects.corpus.remedy_trial import RemedyTrial
from mutkern.workers.checkpoint import Checkpoint

_OTHER_SEEDS = 4


def blame_checker(checker: Checker, trial: Trial, wrong_call: WrongCall) -> Diagnosis | None:
    """Explains a miss of a fault that was wrong in one of the checker's calls."""
    assert trial.context and trial.mutant and isinstance(trial.recording, ProblemCalls)
    calls, outcomes = trial.recording, []

    def rejects(corruption: Corruption) -> bool:
        recording = _CorruptedCalls(
            calls.names, calls.scalars, wrong_call, corruption, interface=calls.interface
        )
        mutant, seed = trial.mutant if corruption.with_patches else None, trial.seed + corruption.other_seed
        experiment = replace(trial, mutant=mutant, seed=seed, recording=recording, answers_as_original=True)
        outcomes.append(run_trial(checker, experiment)[0].verdict.outcome)
        return outcomes[-1] is Outcome.REJECTED

    masks = wrong_call.wrong
    outputs = trial.context.judge().problem.form(wrong_call.choices).outputs
    names = ", ".join(name for i, name in enumerate(outputs) if not masks or any(masks[i]))
    found = blame_comparison(rejects, wrong_call.symptom, names, bool(trial.mutant.cheat), _OTHER_SEEDS)
    return None if Outcome.INVALID in outcomes else found


def blame_inputs(
    checkpoint: Checkpoint, trial: Trial, witness: Recipe, inputs: Sequence[RecordedInput]
) -> Diagnosis | None:
    """Explains a miss of a fault that was right in all of the checker's calls, if any could be recorded."""
    assert trial.context and trial.mutant
    # These two cannot be mixed with other inputs: one is no property of an input, and the other is too large.
    if trial.mutant.needs == SECOND_STREAM:
        return Diagnosis(Cause.SCHEDULE, Aspect.STREAMS)
    if witness.needs_gpu:
        return Diagnosis(Cause.LAYOUT, Aspect.OFFSETS)
    if not inputs:
        return None
    may_race = trial.mutant.family == "sync"

    def diagnose(bisector: InputBisector, search: RemedySearch) -> Diagnosis:
        diagnosis, call, needed = bisector.cause(inputs, may_race)
        return replace(diagnosis, remedy=search.remedy(call, needed))

    return msgspec.convert(_remembered(diagnose, checkpoint, trial, witness, inputs), Diagnosis)


def stricter_comparison(
    checkpoint: Checkpoint, trial: Trial, witness: Recipe, inputs: Sequence[RecordedInput]
) -> Remedy | None:
    """Finds the remedy for a fault that was wrong on the first of these inputs of the checker's."""

    def compare(bisector: InputBisector, search: RemedySearch) -> Remedy | None:
        return search.remedy(inputs[0], []) if inputs else None

    found: Remedy | None = msgspec.convert(
        _remembered(compare, checkpoint, trial, witness, inputs), Remedy | None
    )
    return found


def _remembered(
    experiments: Callable[[InputBisector, RemedySearch], object],
    checkpoint: Checkpoint,
    trial: Trial,
    witness: Recipe,
    inputs: Sequence[RecordedInput],
) -> object:
    """The result depends on the checker only through its inputs, so an edited one finds it in the cache."""
    assert trial.context
    context, judge, program = trial.context, trial.context.judge(), trial.program

    def run() -> object:
        bisector = InputBisector(checkpoint, judge, program, witness)
        search = RemedySearch(judge.problem, bisector, RemedyTrial(checkpoint, context, program), inputs)
        try:
            return msgspec.to_builtins(experiments(bisector, search))
        finally:
            if any(sum(x.nbytes for x in recorded.tensors()) > LARGE_RECORDING for recorded in inputs):
                judge.forget()

    case = (experiments.__name__, program.sources, program.may_race, witness.to_json())
    version = cache.code_version("audit", "subjects/corpus", "testing")
    key = cache.digest(context.cache_key, version, case, [(call.key, call.number) for call in inputs])
    return cache.remember("causes", key, run)


@dataclass
class _CorruptedCalls(ProblemCalls):
    """Makes some elements of one call's outputs grossly wrong."""

    wrong_call: WrongCall
    corruption: Corruption

    def on_call(self, call: RecordedCall, events: Events) -> None:
        if call.key == self.wrong_call.key and call.error is None:
            for index, (_, output) in enumerate(arrays.tensors_in(self.result_of(call), "result")):
                self.corruption.apply(output, self._wrong(index, output.numel()))

    def _wrong(self, output: int, size: int) -> torch.Tensor:
        packed = self.wrong_call.wrong[output] if output < len(self.wrong_call.wrong) else b""
        if len(packed) != -(-size // 8):  # compare_by may give another shape
            return torch.full((size,), not packed or any(packed), device="cpu")
        return torch.from_numpy(np.unpackbits(np.frombuffer(packed, np.uint8), count=size)).bool()
