"""Records a checker's calls of a declared problem. This runs in the checker's process."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from mutkern.audit import arrays
from mutkern.audit.events import Event, Events
from mutkern.audit.recorder import RecordedCall, Recording
from mutkern.device.arguments import copy_of
from mutkern.device.base import Trace
from mutkern.model import Symptom
from mutkern.subjects.corpus.inputs import MOST_BYTES
from mutkern.witness.observe import copy_outputs


class CallCopied(Event, frozen=True, eq=False):
    """One call with its answer. A call that repeats an earlier one exactly is left out."""

    key: str
    input_key: str
    inputs: list[torch.Tensor]
    outputs: tuple[torch.Tensor, ...] | Symptom
    trace: Trace
    changed: list[str]
    mark: tuple[object, ...]  # equal for two calls that are the same in every way


class CallRaised(Event, frozen=True):
    """A call crashed, hung or raised."""


class CallTooLarge(Event, frozen=True):
    """A call could not be copied within the limit on memory."""


@dataclass
class ProblemCalls(Recording):
    """Recognises the calls of a problem among those that a checker makes.

    A command may name the arguments in its own way, and may pass tensors for the outputs after them.
    """

    names: tuple[str, ...]  # of the problem's inputs
    scalars: Mapping[str, torch.dtype]  # those among them that may be passed as numbers

    def inputs_of(self, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor] | None:
        tensors = dict(arrays.tensors_in(arguments, ""))
        scalars = {name: x for name, x in arguments.items() if self.scalars and isinstance(x, numbers.Real)}
        usable = scalars | tensors
        labels = [label for name in arguments for label in usable if label.partition("[")[0] == name]
        if usable.keys() >= set(self.names):
            labels.sort(key=lambda label: self.names.index(label) if label in self.names else len(self.names))
        pairs = list(zip(self.names, labels, strict=False))
        if len(pairs) < len(self.names) or any(l not in tensors and n not in self.scalars for n, l in pairs):  # noqa: E741
            return None
        inputs = {
            n: tensors[x] if x in tensors else torch.tensor(scalars[x], dtype=self.scalars[n])
            for n, x in pairs
        }
        return inputs | {f"output {x}": tensors[x] for x in labels[len(pairs) :] if x in tensors}

    def result_of(self, call: RecordedCall) -> Any:
        """What the call returned, or else the tensors that it was given for its outputs."""
        destinations = tuple(x for name, x in call.inputs.items() if name not in self.names)
        return destinations if call.result is None and destinations else call.result


@dataclass
class CopiedCalls(ProblemCalls):
    """Copies the inputs and outputs of each call, if `is_on`."""

    is_on: bool
    _inputs: dict[str, list[torch.Tensor]] = field(default_factory=dict, init=False, repr=False)
    _marks: set[object] = field(default_factory=set, init=False, repr=False)
    _bytes: int = field(default=0, init=False, repr=False)

    def snapshot(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        size = sum(inputs[name].untyped_storage().nbytes() for name in self.names)
        has_room = self.is_on and self._bytes + size <= MOST_BYTES
        return {name: copy_of(inputs[name], "cpu") for name in self.names if has_room}

    def on_call(self, call: RecordedCall, events: Events) -> None:
        if call.error is not None or not call.before:
            events.add(CallTooLarge() if call.error is None else CallRaised())
            return
        copies, outputs = list(call.before.values()), copy_outputs(self.result_of(call))
        if (key := arrays.exact_digest(copies)) not in self._inputs:
            self._inputs[key] = copies
            self._bytes += sum(x.untyped_storage().nbytes() for x in copies)
        answer = outputs if isinstance(outputs, Symptom) else arrays.exact_digest(outputs)
        if (mark := (key, answer, call.trace.stray_write, *call.changed)) not in self._marks:
            self._marks.add(mark)
            self._bytes += 0 if isinstance(outputs, Symptom) else sum(y.nbytes for y in outputs)
            full_mark = (call.key, call.trace.launches, *mark)
            inputs = self._inputs[key]
            events.add(CallCopied(call.key, key, inputs, outputs, call.trace, call.changed, full_mark))
