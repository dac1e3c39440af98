"""Stores the original's answer to each call that the tests make, and compares a variant's with it."""

from __future__ import annotations

import collections
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from mutkern.audit import arrays
from mutkern.audit.blame import Corruption, most_wrong
from mutkern.audit.checker import Checker, Trial
from mutkern.audit.events import Event, Events, VariantFailed, pickled
from mutkern.audit.recorder import RecordedCall, Recording
from mutkern.audit.trials import Difference, Run
from mutkern.corpus.problem import Precision
from mutkern.files import write_atomically
from mutkern.model import UNBOUNDED, Symptom
from mutkern.subjects.library import answers
from mutkern.subjects.library.answers import Answer
from mutkern.witness.stand_in import least_noise

_MOST_BYTES_A_TEST = 2**26
_EPSILONS = {r"\.bf16": 2.0**-7, r"\.f16|\.tf32": 2.0**-10, r"\.f32": 2.0**-23}


def epsilon_of(call: RecordedCall) -> float:
    found = (
        next((e for types, e in _EPSILONS.items() if re.search(types, p)), 2.0**-52)
        for p in set(call.launches)
    )
    return max(found, default=0.0)


class AnswerStored(Event, frozen=True):
    """The original's answer to one call was stored."""

    key: str
    rounding: float  # the tolerance of `allclose` that rounding its outputs takes


class OutputCompared(Event, frozen=True):
    """One output of a variant differs from the original's."""

    difference: Difference
    tolerance: float = 0.0  # of `allclose`, at which it would pass


@dataclass(frozen=True)
class _StoredCall:
    inputs: dict[str, str]  # their digests
    input_size: float
    floor: float
    stray_write: bool
    outputs: dict[str, Answer]


@dataclass
class DigestedInputs(Recording):
    """Notices the inputs that a call writes to, which count among its outputs."""

    def snapshot(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        return {label: arrays.digest(x) for label, x in inputs.items()}

    def outputs_of(self, call: RecordedCall) -> dict[str, torch.Tensor]:
        return dict(arrays.tensors_in(call.result, "result")) | {
            name: call.inputs[name] for name in call.changed
        }


@dataclass
class _Answers(DigestedInputs):
    folder: Path = field(repr=False)
    is_poisoned: bool  # answers are stored twice: with zeros in fresh memory, and with poison

    def _file(self, key: str, is_poisoned: bool) -> Path:
        return self.folder / "answers" / f"{key}-{is_poisoned:d}"


@dataclass
class StoreAnswers(_Answers):
    """Writes the original's answers to the audit's folder."""

    precision: Precision | None
    _bytes: collections.Counter[str] = field(default_factory=collections.Counter, init=False, repr=False)
    _input_size: float = field(default=0.0, init=False, repr=False)

    def snapshot(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        sizes = (answers.largest(arrays.sample(x)) for x in inputs.values() if x.is_floating_point())
        self._input_size = max(sizes, default=0.0)
        return super().snapshot(inputs)

    def on_call(self, call: RecordedCall, events: Events) -> None:
        if call.error is not None or self._bytes[events.scope] > _MOST_BYTES_A_TEST:
            return
        outputs = {label: Answer.of(x) for label, x in self.outputs_of(call).items()}
        real = [
            x.dtype
            for x in (*call.inputs.values(), *(a.values for a in outputs.values()))
            if x.is_floating_point()
        ]
        epsilon = max(
            [
                epsilon_of(call),
                self.precision.epsilon if self.precision else 0,
                *(torch.finfo(dtype).eps for dtype in real if dtype.itemsize > 1),
            ]
        )
        floor = least_noise(epsilon or torch.finfo(torch.float32).eps)
        data = pickled(_StoredCall(call.before, self._input_size, floor, call.trace.stray_write, outputs))
        self._bytes[events.scope] += len(data)
        write_atomically(self._file(call.key, self.is_poisoned), data)
        events.add(AnswerStored(call.key, max(map(answers.rounding, outputs.values()), default=0.0)))


@dataclass
class CompareAnswers(_Answers):
    """Compares each call with the original's at the same point of the same test, if the inputs agree."""

    measures_error: bool = False
    corruption: Corruption | None = None
    corrupted: tuple[tuple[str, str], ...] = ()  # the calls and outputs that `corruption` is applied to

    def _read(self, key: str, is_poisoned: bool) -> _StoredCall | None:
        path = self._file(key, is_poisoned)
        return pickle.loads(path.read_bytes()) if path.exists() else None

    def on_call(self, call: RecordedCall, events: Events) -> None:
        def differs(label: str, symptom: Symptom) -> None:
            difference = Difference(events.scope, call.key, call.function, label, symptom=symptom)
            is_value = symptom not in (Symptom.STRAY_WRITE, Symptom.CHANGED_INPUT)
            events.add(OutputCompared(difference, UNBOUNDED * is_value))

        ordinary, poisoned = self._read(call.key, False), self._read(call.key, True)
        stored = poisoned if self.is_poisoned else ordinary
        if ordinary is None or stored is None or stored.inputs != call.before:
            return None
        if call.error is not None:
            return differs("", Symptom.EXCEPTION)
        if call.trace.stray_write and not stored.stray_write:
            differs("", Symptom.STRAY_WRITE)
        for label in sorted(set(call.changed) - stored.outputs.keys()):
            differs(label, Symptom.CHANGED_INPUT)
        outputs = call.inputs | self.outputs_of(call)
        for label, expected in stored.outputs.items():
            if label not in outputs or (actual := Answer.of(outputs[label])).form != expected.form:
                differs(label, Symptom.WRONG_SHAPE)
            elif label in ordinary.outputs:
                ignored = answers.unwritten(
                    ordinary.outputs[label], poisoned.outputs.get(label) if poisoned else None
                )
                symptom, error = answers.compare(actual, expected, ignored, stored.input_size)
                place = (events.scope, call.key, call.function, label, str(actual.values.dtype))
                if symptom:
                    differs(label, symptom)
                elif tolerance := answers.tolerance(actual, expected, ignored):
                    worst = answers.worst_element(actual, expected, ignored, outputs[label])
                    events.add(
                        OutputCompared(Difference(*place, None, (error,), (stored.floor,), worst), tolerance)
                    )
                if self.corruption and (call.key, label) in self.corrupted:
                    wrong = most_wrong(answers.distances(actual, expected, ignored))
                    flags = torch.zeros(
                        outputs[label].numel(), dtype=torch.bool, device=outputs[label].device
                    )
                    flags[arrays.sampled_places(outputs[label])] = wrong.to(flags.device)
                    self.corruption.apply(outputs[label], flags)
        return None

    def analyse(self, checker: Checker, trial: Trial, events: Events, run: Run) -> Run:
        compared = events.of(OutputCompared)
        run.differences = tuple(event.difference for event in compared)
        if self.measures_error:
            run.error = (
                UNBOUNDED if events.of(VariantFailed) else max((e.tolerance for e in compared), default=0.0)
            )
        return run
