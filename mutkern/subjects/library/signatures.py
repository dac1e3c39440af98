"""Describes the calls that a library's tests make, well enough to draft a problem from them."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct

from mutkern.audit.coverage import Coverage, Reach
from mutkern.audit.events import Event, Events
from mutkern.audit.recorder import RecordedCall
from mutkern.corpus.problem import Precision
from mutkern.device.arguments import is_cupy
from mutkern.subjects.library.baseline import Baseline
from mutkern.subjects.library.precision import PrecisionRecording


class Array(Struct, frozen=True):
    """A tensor that a call took or gave."""

    shape: tuple[int, ...]
    dtype: str
    low: float = 0.0
    high: float = 0.0
    is_contiguous: bool = True
    is_cupy: bool = False
    may_be_offsets: bool = False  # it is a sorted vector of integers that starts with 0


class Constant(Struct, frozen=True):
    """Any other argument."""

    kind: str
    text: str | None = None  # Python source that gives its value, if there is any
    is_context: bool = False  # autograd passes it to the forward method of a Function


class Signature(Event, frozen=True, eq=False):
    """One call of a function in a mutated file."""

    path: Path
    module: str
    function: str
    positional: int  # the number of arguments that may be passed by position
    arguments: dict[str, Array | Constant]
    outputs: dict[str, Array]
    precision: Precision

    @property
    def root(self) -> Path:
        """The entry of sys.path under which the module was found."""
        return self.path.parents[self.module.count(".") + (self.path.stem == "__init__")]


def record_signatures(baseline: Baseline) -> list[Signature]:
    trial = replace(baseline.trial, recording=_Signatures(covers_inputs=True, launchers=baseline.launchers))
    events = baseline.run("Recording calls", trial, [test.name for test in baseline.tests])
    return events.of(Signature, sorted(events.by_scope(Signature)))


@dataclass
class _Signatures(PrecisionRecording):
    calls_start_in_mutated_files = True

    def coverage_of(self, inputs: Mapping[str, torch.Tensor], arguments: Mapping[str, Any]) -> Coverage:
        """Reads every element, since a sample could miss the largest index."""
        return Coverage({}, {name: Reach.of(x, x) for name, x in inputs.items()})

    def on_call(self, call: RecordedCall, events: Events) -> None:
        if call.error is None and call.frame and call.trace.launches:
            code, module = call.frame.f_code, call.frame.f_globals["__name__"]
            names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            arguments = {name: _describe(call, name, call.arguments[name]) for name in names}
            outputs = {name: Array(tuple(y.shape), str(y.dtype)) for name, y in self.outputs_of(call).items()}
            place = (Path(code.co_filename).resolve(), module, code.co_qualname)
            policies = [*map(self.precision_of, self.outputs_of(call).values())]
            precision = max(policies, key=lambda policy: policy.epsilon, default=Precision())
            events.add(Signature(*place, code.co_argcount, arguments, outputs, precision))


def _describe(call: RecordedCall, name: str, value: Any) -> Array | Constant:
    if call.coverage and (reach := call.coverage.tensors.get(name)):
        x, ends = call.inputs[name], (reach.low or 0.0, reach.high or 0.0)
        is_vector = x.dtype in (torch.int32, torch.int64) and x.dim() == 1 and len(x) > 1
        is_sorted = is_vector and bool(x[0] == 0) and bool((x.diff() >= 0).all())
        return Array(tuple(x.shape), str(x.dtype), *ends, not reach.strided, is_cupy(value), is_sorted)
    if isinstance(value, torch.autograd.function.FunctionCtx):
        return Constant("context", is_context=True)
    try:
        literal = value if isinstance(value, torch.dtype) else ast.literal_eval(repr(value))
        return Constant("constant", repr(literal))
    except (ValueError, SyntaxError):
        return Constant(type(value).__name__)
