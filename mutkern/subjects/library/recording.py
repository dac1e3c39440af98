"""Stores the original's answer to each call that the tests make, and compares a variant's with it."""

import collections
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from mutkern.audit import arrays
from mutkern.audit.blame import Corruption, most_wrong
from mutkern.audit.checker import Checker, Trial
from mutkern.audit.events import Event, Events, VariantFailed, pickled
from mutkern.audit.recorder import RecordedCall
from mutkern.audit.trials import Difference, Run
from mutkern.corpus.domain import Tensor
from mutkern.corpus.problem import Precision
from mutkern.files import write_atomically
from mutkern.model import UNBOUNDED, Symptom
from mutkern.ptx.syntax import has_atomics
from mutkern.subjects.library.answers import Answer, Comparison, Expected, largest
from mutkern.subjects.library.precision import DigestedInputs, PrecisionRecording
from mutkern.witness import no_reference

_MOST_BYTES_A_TEST = 2**26


class AnswerStored(Event, frozen=True):
    """The original's answer to one call was stored."""

    key: str
    rounding: float  # the tolerance of `allclose` that rounding its outputs takes
    digest: str  # of its outputs. It is empty if it launched no kernel
    stray: Symptom | None  # set if it went out of bounds, as far as the device noticed


class OutputCompared(Event, frozen=True):
    """One output of a variant differs from the original's."""

    difference: Difference
    tolerance: float = 0.0  # of `allclose`, at which it would pass


@dataclass(frozen=True)
class _StoredCall:
    inputs: dict[str, str]  # their digests
    stray_write: bool
    uses_low_precision: bool
    has_atomics: bool  # which may hand out the places of an output in any order
    outputs: dict[str, Expected]


def _file(folder: Path, key: str, is_poisoned: bool) -> Path:
    """Answers are stored twice: with zeros in fresh memory, and with poison there."""
    return folder / "answers" / f"{key}-{is_poisoned:d}"


@dataclass
class StoreAnswers(PrecisionRecording):
    """Writes the original's answers to the audit's folder."""

    folder: Path
    is_poisoned: bool
    precision: Precision | None  # as the user gave it
    _bytes: collections.Counter[str] = field(default_factory=collections.Counter, init=False)
    _input_size: float = field(default=0.0, init=False)
    _has_atomics: bool = field(default=False, init=False)

    def snapshot(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        sizes = (largest(arrays.sample(x)) for x in inputs.values() if x.is_floating_point())
        self._input_size, self._has_atomics = max(sizes, default=0.0), False
        return super().snapshot(inputs)

    def on_launch(self, arguments: list[torch.Tensor], scope: str) -> Callable[[str], None]:
        note_precision = super().on_launch(arguments, scope)

        def on_end(ptx: str) -> None:
            note_precision(ptx)
            self._has_atomics |= has_atomics(ptx)

        return on_end

    def on_call(self, call: RecordedCall, events: Events) -> None:
        if call.error is not None or self._bytes[events.scope] > _MOST_BYTES_A_TEST:
            return
        self.note_arithmetic(call)
        outputs = {label: self._expected(y) for label, y in self.outputs_of(call).items()}
        traits = (call.trace.stray_write, self.uses_low_precision, self._has_atomics or call.has_atomics)
        data = pickled(_StoredCall(call.before, *traits, outputs))
        self._bytes[events.scope] += len(data)
        write_atomically(_file(self.folder, call.key, self.is_poisoned), data)
        rounding = max((y.answer.rounding for y in outputs.values()), default=0.0)
        digest = "".join(arrays.digest(y.answer.values) for y in outputs.values() if call.trace.launches)
        stray_read = Symptom.STRAY_READ if call.trace.stray_access else None
        events.add(
            AnswerStored(
                call.key, rounding, digest, Symptom.STRAY_WRITE if call.trace.stray_write else stray_read
            )
        )

    def _expected(self, output: torch.Tensor) -> Expected:
        spec = Tensor("", dtype=output.dtype, quantised=self.is_quantised(output))
        return Expected(Answer.of(output), spec, self.precision_of(output, self.precision), self._input_size)


@dataclass
class CompareAnswers(DigestedInputs):
    """Compares each call with the original's at the same point of the same test, if the inputs agree."""

    folder: Path = field(repr=False)
    is_poisoned: bool
    measures_error: bool = False
    corruption: Corruption | None = None
    corrupted: tuple[tuple[str, str], ...] = ()  # the calls and outputs that `corruption` is applied to

    def _read(self, key: str, is_poisoned: bool) -> _StoredCall | None:
        path = _file(self.folder, key, is_poisoned)
        return pickle.loads(path.read_bytes()) if path.exists() else None

    def on_call(self, call: RecordedCall, events: Events) -> None:
        def differs(label: str, symptom: Symptom, tolerance: float = UNBOUNDED) -> None:
            difference = Difference(events.scope, call.key, call.function, label, symptom=symptom)
            events.add(OutputCompared(difference, tolerance))

        ordinary, poisoned = self._read(call.key, False), self._read(call.key, True)
        stored = poisoned if self.is_poisoned else ordinary
        if ordinary is None or stored is None or stored.inputs != call.before:
            return
        if call.error is not None:
            differs("", Symptom.EXCEPTION)
            return
        if call.trace.stray_write and not stored.stray_write:
            differs("", Symptom.STRAY_WRITE, 0.0)
        for label in sorted(set(call.changed) - stored.outputs.keys()):
            differs(label, Symptom.CHANGED_INPUT, 0.0)
        outputs = call.inputs | self.outputs_of(call)
        with_poison = {label: y.answer for label, y in poisoned.outputs.items()} if poisoned else {}
        for label, expected in stored.outputs.items():
            if label not in outputs or (actual := Answer.of(outputs[label])).form != expected.answer.form:
                differs(label, Symptom.WRONG_SHAPE)
            elif label in ordinary.outputs:
                ignored = ordinary.outputs[label].answer.unwritten(with_poison.get(label))
                found, places = Comparison(actual, expected, ignored), arrays.sampled_places(outputs[label])
                if found.is_non_finite:
                    differs(label, Symptom.NON_FINITE)
                elif found.distances.any() and not (stored.has_atomics and found.is_reordered()):
                    place = (events.scope, call.key, call.function, label, str(expected.spec.dtype))
                    measures = (found.errors(), no_reference.floors(expected.spec, expected.precision))
                    details = (found.worst_element(places), stored.uses_low_precision)
                    difference = Difference(*place, None, *measures, *details)
                    events.add(OutputCompared(difference, found.tolerance()))
                if self.corruption and (call.key, label) in self.corrupted:
                    _corrupt(outputs[label], expected.answer, most_wrong(found.distances), self.corruption)

    def analyse(self, checker: Checker, trial: Trial, events: Events, run: Run) -> Run:
        compared = events.of(OutputCompared)
        run.differences = tuple(event.difference for event in compared)
        if self.measures_error:
            tolerances = [UNBOUNDED] if events.of(VariantFailed) else [event.tolerance for event in compared]
            run.error = max(tolerances, default=0.0)
        return run


def _corrupt(output: torch.Tensor, expected: Answer, wrong: torch.Tensor, corruption: Corruption) -> None:
    """Puts the original's answer in place first, so that the corrupted elements are the only wrong ones."""
    places, values = arrays.sampled_places(output), output.flatten().clone()
    arrays.bits_of(values)[places] = arrays.bits_of(expected.values).to(output.device)
    output.data.copy_(values.view(output.shape))
    flags = torch.zeros_like(values, dtype=torch.bool)
    flags[places] = wrong.to(output.device)
    corruption.apply(output, flags)
