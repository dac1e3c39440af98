"""Records a checker's calls of a declared problem. This runs in the checker's process."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from mutkern import cache
from mutkern.audit import arrays
from mutkern.audit.events import Event, Events
from mutkern.audit.recorder import RecordedCall, Recording
from mutkern.corpus import parameters
from mutkern.corpus.calling import gather_outputs
from mutkern.corpus.choices import is_set, label_of
from mutkern.corpus.problem import Problem
from mutkern.device.arguments import copy_of
from mutkern.device.base import Trace
from mutkern.model import Symptom
from mutkern.subjects.corpus.inputs import MOST_BYTES
from mutkern.witness.observe import changed_inputs, copy_outputs


class CallCopied(Event, frozen=True, eq=False):
    """One call with its answer. A call that repeats an earlier one exactly is left out."""

    key: str
    input_key: str
    inputs: dict[str, torch.Tensor]  # those that were given
    labels: dict[str, str]  # of its arguments
    outputs: tuple[torch.Tensor, ...] | Symptom
    trace: Trace
    changed: list[str]
    mark: tuple[object, ...]  # equal for two calls that are the same in every way
    parameters: str = ""


class CallRaised(Event, frozen=True):
    """A call crashed, hung or raised."""


class CallTooLarge(Event, frozen=True):
    """A call could not be copied within the limit on memory."""


@dataclass(frozen=True)
class Interface:
    """What a checker's process must know of a problem with choices or updated inputs. It cannot load one."""

    arguments: tuple[str, ...] = ()
    may_be_absent: tuple[str, ...] = ()
    outputs: tuple[tuple[str, str], ...] = ()  # the `updates` and the `when` of each

    @classmethod
    def of(cls, problem: Problem) -> "Interface":
        absent = tuple(name for name, spec in problem.inputs.items() if spec.optional or spec.when)
        outputs = tuple((spec.updates, spec.when) for spec in problem.outputs.values())
        return cls() if problem.form().is_plain else cls(tuple(problem.arguments), absent, outputs)


@dataclass
class ProblemCalls(Recording):
    """Recognises the calls of a problem among those that a checker makes.

    A command may name the arguments in its own way, and may pass tensors for the outputs after them.
    """

    names: tuple[str, ...]  # of the problem's inputs
    scalars: Mapping[str, torch.dtype]  # those among them that may be passed as numbers
    interface: Interface = field(default=Interface(), kw_only=True)

    def inputs_of(self, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor] | None:
        if not arguments.keys() >= set(self.interface.arguments):
            return None
        names = [
            n for n in self.names if n not in self.interface.may_be_absent or arguments.get(n, 0) is not None
        ]
        arguments = {name: x for name, x in arguments.items() if name not in self.interface.arguments}
        tensors = dict(arrays.tensors_in(arguments, ""))
        scalars = {name: x for name, x in arguments.items() if self.scalars and isinstance(x, numbers.Real)}
        usable = scalars | tensors
        labels = [label for name in arguments for label in usable if label.partition("[")[0] == name]
        if usable.keys() >= set(names):
            labels.sort(key=lambda label: names.index(label) if label in names else len(names))
        pairs = list(zip(names, labels, strict=False))
        if len(pairs) < len(names) or any(l not in tensors and n not in self.scalars for n, l in pairs):  # noqa: E741
            return None
        inputs = {
            n: tensors[x] if x in tensors else torch.tensor(scalars[x], dtype=self.scalars[n])
            for n, x in pairs
        }
        return inputs | {f"output {x}": tensors[x] for x in labels[len(pairs) :] if x in tensors}

    def result_of(self, call: RecordedCall) -> Any:
        """The outputs: what the call returned or updated, or else the tensors that it was given for them."""
        destinations = tuple(x for name, x in call.inputs.items() if name not in self.names)
        result = destinations if call.result is None and destinations else call.result
        if not self.interface.outputs:
            return result
        due = (name for name, when in self.interface.outputs if not when or is_set(call.arguments.get(when)))
        return gather_outputs(
            result, [call.inputs.get(name) for name in due if not name or name in call.inputs]
        )


@dataclass
class CopiedCalls(ProblemCalls):
    """Copies the inputs and outputs of each call, if `is_on`."""

    is_on: bool
    _inputs: dict[str, dict[str, torch.Tensor]] = field(default_factory=dict, init=False, repr=False)
    _marks: set[object] = field(default_factory=set, init=False, repr=False)
    _bytes: int = field(default=0, init=False, repr=False)

    def snapshot(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        names = [name for name in self.names if name in inputs]
        size = sum(inputs[name].untyped_storage().nbytes() for name in names)
        has_room = self.is_on and self._bytes + size <= MOST_BYTES
        return {name: copy_of(inputs[name], "cpu") for name in names if has_room}

    def on_call(self, call: RecordedCall, events: Events) -> None:
        if call.error is not None or not call.before:
            events.add(CallTooLarge() if call.error is None else CallRaised())
            return
        copies, outputs = list(call.before.values()), copy_outputs(self.result_of(call))
        labels = {name: label_of(call.arguments[name]) for name in self.interface.arguments}
        key, changed = arrays.exact_digest(copies), call.changed
        if self.interface.outputs:
            key = cache.digest(key, labels, list(call.before))
            changed = changed_inputs(call.inputs, call.before, [name for name, _ in self.interface.outputs])
        if kind := parameters.current():
            key = cache.digest(key, kind)
        if key not in self._inputs:
            self._inputs[key] = call.before
            self._bytes += sum(x.untyped_storage().nbytes() for x in copies)
        answer = outputs if isinstance(outputs, Symptom) else arrays.exact_digest(outputs)
        if (mark := (key, answer, call.trace.stray_write, *changed)) not in self._marks:
            self._marks.add(mark)
            self._bytes += 0 if isinstance(outputs, Symptom) else sum(y.nbytes for y in outputs)
            full_mark = (call.key, call.trace.launches, *mark)
            inputs = self._inputs[key]
            events.add(
                CallCopied(call.key, key, inputs, labels, outputs, call.trace, changed, full_mark, kind)
            )
