"""Measures how wrong a variant's answers to a checker were, whatever the checker made of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np
import torch

from mutkern import cache
from mutkern.audit.blame import most_wrong
from mutkern.corpus.choices import Choices
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import Recipe
from mutkern.model import UNBOUNDED, Symptom
from mutkern.subjects.corpus.hybrid_input import HybridInput
from mutkern.subjects.corpus.inputs import RecordedInput
from mutkern.witness.context import ProblemContext
from mutkern.witness.judge import MARGIN, Judge
from mutkern.witness.measure import LARGEST, MEASURES, allclose_tolerance, distances
from mutkern.witness.observe import Observation, assess, not_finite
from mutkern.witness.reference import expected_outputs, non_finite_kinds

_MOST_JUDGED, _MOST_KEPT = 3, 6
LARGE_RECORDING = 2**23

# The references for the latest trial in this process. The next one usually passes the same inputs.
_references: dict[tuple[str, str], list[torch.Tensor] | None] = {}


@dataclass(frozen=True)
class AnsweredCall:
    """One call of the checker's that fits the problem."""

    key: str
    input: RecordedInput
    answer: Observation
    mark: tuple[object, ...]  # equal for two calls that are the same in every way


@dataclass(frozen=True)
class WrongCall:
    """A call in which the variant was wrong."""

    key: str
    symptom: Symptom
    wrong: tuple[bytes, ...] = ()  # for each output, a bit for each element; empty if any may be wrong
    choices: Choices = ()
    input: str = ""  # its key


@dataclass(frozen=True)
class CallAnalysis:
    """What the calls of one trial show."""

    error: float | None = None  # as in `Run`
    wrong_call: WrongCall | None = None
    inputs: list[str] = field(default_factory=list)  # for a fault, the key of one input of each kind


def analyse_calls(
    context: ProblemContext, program: Program, calls: Sequence[AnsweredCall], is_fault: bool
) -> CallAnalysis:
    """The result depends only on what was passed and answered, so an edited checker finds it in the cache."""
    version = cache.code_version("audit", "subjects/corpus")
    key = cache.digest(context.cache_key, version, program.sources, [call.mark for call in calls], is_fault)

    def analyse() -> object:
        return msgspec.to_builtins(_analyse(context.judge(), program, calls, is_fault))

    stored = cache.remember("analyses", key, analyse)
    return msgspec.convert(stored, CallAnalysis)


def _analyse(judge: Judge, program: Program, calls: Sequence[AnsweredCall], is_fault: bool) -> CallAnalysis:
    for key in _references.keys() - {(judge.loaded.digest, call.input.key) for call in calls}:
        del _references[key]
    assessed = [found for call in calls if (found := _assess(judge, call))]
    error = max((_error(seen, expected) for _, seen, expected in assessed), default=None)
    worst = sorted(assessed, key=lambda found: -found[1].severity)[:_MOST_JUDGED] if is_fault else []
    judged = ((_wrong_call(judge, program, *found), found[0].input.key) for found in worst)
    wrong_call = next((replace(wrong, input=key) for wrong, key in judged if wrong), None)
    kept = _one_of_each_kind([call.input for call, *_ in assessed]) if is_fault else []
    tensors = (x for call in calls for x in (*call.input.tensors(), *call.answer.outputs))
    if sum(x.nbytes for x in tensors) > LARGE_RECORDING:
        judge.forget()
    return CallAnalysis(error, wrong_call, [recorded.key for recorded in kept])


def _assess(judge: Judge, call: AnsweredCall) -> tuple[AnsweredCall, Observation, list[torch.Tensor]] | None:
    inputs = call.input.tensors()
    if any(size == 0 < judge.problem.dims[name].low for name, size in call.input.dims):
        return None
    if (key := (judge.loaded.digest, call.input.key)) not in _references:
        _references[key] = expected_outputs(judge.loaded, call.input.recipe, inputs)
    if (expected := _references[key]) is None:
        return None
    return call, assess(judge.problem.form(call.input.choices), call.answer, inputs, expected), expected


def _error(seen: Observation, expected: list[torch.Tensor]) -> float:
    if seen.symptom in (Symptom.NON_FINITE, Symptom.INVALID_OUTPUT, Symptom.WRONG_SHAPE):
        return UNBOUNDED
    return max(map(allclose_tolerance, seen.outputs, expected), default=0.0)


def _wrong_call(
    judge: Judge, program: Program, call: AnsweredCall, seen: Observation, expected: list[torch.Tensor]
) -> WrongCall | None:
    choices = call.input.choices
    if seen.symptom is Symptom.NON_FINITE:
        broken = map(not_finite, judge.problem.form(choices).outputs.values(), call.answer.outputs, expected)
        return WrongCall(call.key, seen.symptom, tuple(map(_packed, broken)), choices)
    if seen.symptom:
        return WrongCall(call.key, seen.symptom, (), choices)
    hybrid = HybridInput.of(judge.problem, call.input)
    if (case := judge.case(hybrid)) is None:
        return None
    if (symptom := judge.check_observation(program, hybrid, seen, quick=True).symptom) is None:
        return None
    masks = []
    for i, (actual, wanted) in enumerate(zip(seen.outputs, expected, strict=True)):
        place = MEASURES * i + LARGEST
        noise = max(original.errors[place] for original in case.originals.values())
        worst = most_wrong(distances(actual, wanted)) if wanted.numel() else wanted.bool()
        masks.append(worst & (seen.errors[place] > MARGIN * noise))
    # A bias can be wrong while no single element is.
    packed = tuple(map(_packed, masks)) if any(m.any() for m in masks) else ()
    return WrongCall(call.key, symptom, packed, choices)


def _packed(mask: torch.Tensor) -> bytes:
    return np.packbits(mask.flatten().numpy()).tobytes()


def _one_of_each_kind(calls: list[RecordedInput]) -> list[RecordedInput]:
    """Inputs are of one kind if they are random samples of one distribution. The largest come first."""
    kinds: dict[object, RecordedInput] = {}
    for call in calls:
        means = (x.double().nan_to_num(0.0, 0.0, 0.0).abs().mean() for x in call.tensors() if x.numel() > 64)
        sizes = [mean.clamp(min=2.0**-64).log2() / 3 for mean in means]
        strides, special = [x.stride() for x in call.tensors()], sorted(non_finite_kinds(call.tensors()))
        kinds.setdefault(
            (call.dims, call.choices, call.parameters, *strides, *special, *(int(s) for s in sizes)), call
        )
    ordered = sorted(kinds.values(), key=lambda call: -Recipe(call.dims).work)
    return ordered if len(ordered) <= _MOST_KEPT else ordered[:: -(-len(ordered) // _MOST_KEPT)]
