"""Works out how precisely the unchanged library computes each output, which sets the floor of its noise."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from mutkern.audit import arrays
from mutkern.audit.recorder import RecordedCall, Recording
from mutkern.corpus.problem import Precision
from mutkern.errors import MutkernError
from mutkern.model import PRECISIONS
from mutkern.ptx.rounding import arithmetic_epsilon, rounds_to_integers
from mutkern.witness.measure import is_low_precision

_BYTES = (torch.int8, torch.uint8)


def precision_named(name: str) -> Precision:
    if name not in PRECISIONS:
        raise MutkernError(f"precision must be one of {', '.join(PRECISIONS)}, not {name!r}")
    return Precision(tf32=True) if name == "tf32" else Precision(name)


@dataclass
class DigestedInputs(Recording):
    """Notices the inputs that a call writes to, which count among its outputs."""

    def snapshot(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        return {label: arrays.digest(x) for label, x in inputs.items()}

    def outputs_of(self, call: RecordedCall) -> dict[str, torch.Tensor]:
        return dict(arrays.tensors_in(call.result, "result")) | {n: call.inputs[n] for n in call.changed}


@dataclass
class PrecisionRecording(DigestedInputs):
    """Follows low-precision values from one kernel to the next, as from a forward pass to the backward pass.

    Tensors are known by their contents, since a library may copy or reshape them on the way.
    """

    # By test and contents, the epsilon of each low-precision tensor that a kernel wrote.
    _written: dict[tuple[str, str], float] = field(default_factory=dict, init=False, repr=False)
    # The rest is about the current call.
    _given: set[str] = field(default_factory=set, init=False, repr=False)
    _results: dict[str, float] = field(default_factory=dict, init=False, repr=False)
    _epsilon: float = field(default=0.0, init=False, repr=False)
    _exact: set[str] = field(default_factory=set, init=False, repr=False)  # contents that are no rounding
    uses_low_precision: bool = field(default=False, init=False, repr=False)

    def snapshot(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        self._given, self._results, self._epsilon = set(_low_precision_contents(inputs.values())), {}, 0.0
        self.uses_low_precision, self._exact = bool(self._given), set()
        return super().snapshot(inputs)

    def on_launch(self, arguments: list[torch.Tensor], scope: str) -> Callable[[str], None]:
        before = _low_precision_contents(arguments)

        def on_end(ptx: str) -> None:
            after = _low_precision_contents(arguments)
            read = (self._written.get((scope, contents), 0.0) for contents in before.keys() - self._given)
            self._epsilon = max([self._epsilon, arithmetic_epsilon(ptx), *read])
            self.uses_low_precision |= bool(after)
            if not rounds_to_integers(ptx):
                self._exact |= {_contents(x) for x in arguments if x.dtype in _BYTES}
            self._results |= (written := {c: epsilon for c, epsilon in after.items() if c not in before})
            self._written |= {(scope, contents): epsilon for contents, epsilon in written.items()}

        return on_end

    def note_arithmetic(self, call: RecordedCall) -> None:
        if call.epsilon:
            self._epsilon = max(self._epsilon, call.epsilon)
            is_rounded = any(is_low_precision(y.dtype) for y in self.outputs_of(call).values())
            self.uses_low_precision |= is_rounded or call.epsilon > Precision().epsilon

    def precision_of(self, output: torch.Tensor, at_least: Precision | None = None) -> Precision:
        """The coarsest arithmetic that led to one output of the current call."""
        epsilons = [self._epsilon or Precision().epsilon, at_least.epsilon if at_least else 0.0]
        if self._results and _contents(output) not in self._results:  # torch may have made it from those
            epsilons += self._results.values()
        policies = [precision_named(name) for name in PRECISIONS if name != "tf32"]
        return next((policy for policy in policies if policy.epsilon >= max(epsilons)), policies[-1])

    def is_quantised(self, output: torch.Tensor) -> bool:
        """Tells rounded real numbers from masks, indices and packed bits, which must be exact."""
        if output.dtype not in _BYTES or _contents(output) in self._exact:
            return False
        return bool(((output < 0) | (output > 1)).any())


def _contents(tensor: torch.Tensor) -> str:
    return arrays.digest(tensor.reshape(-1))


def _low_precision_contents(tensors: Iterable[torch.Tensor]) -> dict[str, float]:
    return {_contents(x): torch.finfo(x.dtype).eps for x in tensors if is_low_precision(x.dtype)}
