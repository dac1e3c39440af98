"""Records the original's answer to each call of the tests', and holds a variant's against it."""

from __future__ import annotations

import collections
import io
from dataclasses import dataclass, field
from typing import Any

import torch

from mutkern import cache
from mutkern.files import write_atomically
from mutkern.library import answers
from mutkern.library.journal import Journal
from mutkern.library.plan import Plan
from mutkern.model import UNBOUNDED
from mutkern.witness.stand_in import least_noise

_MOST_BYTES_A_TEST = 2**26
_FLOAT32 = torch.finfo(torch.float32).eps


@dataclass
class Call:
    arguments: dict[str, torch.Tensor]
    digests: dict[str, str]
    input_size: float
    name: str = ""  # of the first function of a mutated file that it reached
    epsilon: float = 0.0  # of the coarsest arithmetic in its kernels
    stray_write: bool = False
    is_backward: bool = field(default_factory=lambda: torch._C._current_graph_task_id() != -1)

    @classmethod
    def begin(cls, given: dict[str, Any], plan: Plan) -> Call:
        arguments = dict(answers.arrays_in(given, ""))
        real = [x for x in arguments.values() if x.is_floating_point()] if plan.task == "record" else []
        digests = {label: answers.digest(x) for label, x in arguments.items()}
        return cls(arguments, digests, max(map(answers.largest, real), default=0.0))


class Calls:
    """Two calls are the same if they come at the same point of the same test, with the same tensors."""

    def __init__(self, plan: Plan, journal: Journal) -> None:
        self._plan, self._journal = plan, journal
        self._counts = collections.Counter[object]()
        self._bytes = collections.Counter[str]()

    def end(self, call: Call, result: Any, error: BaseException | None) -> None:
        self._counts[place := (self._journal.scope, call.name)] += 1
        key = cache.digest(place, self._counts[place])[:20]
        if error is not None:
            if self._plan.task == "compare" and self._load(key, call):
                self._differ(key, call, "", "exception", UNBOUNDED)
            return
        outputs = dict(answers.arrays_in(result, "result"))
        # A backward pass may use the gradient that it is given as scratch memory.
        if not call.is_backward:
            outputs |= {n: x for n, x in call.arguments.items() if answers.digest(x) != call.digests[n]}
        if self._plan.task == "record":
            self._record(key, call, outputs)
        elif (record := self._load(key, call)) is not None:
            self._compare(key, call, outputs, record)

    def _file(self, key: str, sanitize: bool) -> Any:
        return self._plan.folder / "answers" / f"{key}-{sanitize:d}"

    def _record(self, key: str, call: Call, outputs: dict[str, torch.Tensor]) -> None:
        if self._bytes[self._journal.scope] > _MOST_BYTES_A_TEST:
            return
        real = [x for x in (*call.arguments.values(), *outputs.values()) if x.is_floating_point()]
        epsilon = max([call.epsilon, *(torch.finfo(x.dtype).eps for x in real if x.element_size() > 1)])
        record = {
            "inputs": call.digests,
            "input_size": call.input_size,
            "floor": least_noise(epsilon or _FLOAT32),
            "stray_write": call.stray_write,
            "outputs": {label: answers.take(x) for label, x in outputs.items()},
        }
        torch.save(record, data := io.BytesIO())
        self._bytes[self._journal.scope] += data.tell()
        write_atomically(self._file(key, self._plan.run_options.sanitize), data.getvalue())
        self._journal.note("call", key)

    def _read(self, key: str, sanitize: bool) -> Any:
        path = self._file(key, sanitize)
        return torch.load(path, weights_only=True) if path.exists() else None

    def _load(self, key: str, call: Call) -> Any:
        record = self._read(key, self._plan.run_options.sanitize)
        return record if record is not None and record["inputs"] == call.digests else None

    def _compare(self, key: str, call: Call, outputs: dict[str, torch.Tensor], record: Any) -> None:
        other = self._read(key, not self._plan.run_options.sanitize)
        ordinary, poisoned = (other, record) if self._plan.run_options.sanitize else (record, other)
        if ordinary is None:
            return
        if call.stray_write and not record["stray_write"]:
            self._differ(key, call, "", "stray-write", UNBOUNDED)
        for label in outputs.keys() & call.arguments.keys() - record["outputs"].keys():
            self._differ(key, call, label, "changed-input", UNBOUNDED)
        for label, expected in record["outputs"].items():
            if (tensor := outputs.get(label, call.arguments.get(label))) is None:
                self._differ(key, call, label, "wrong-shape", UNBOUNDED)
            elif label in ordinary["outputs"]:
                actual = answers.take(tensor)
                ignored = answers.unwritten(
                    ordinary["outputs"][label], poisoned and poisoned["outputs"].get(label)
                )
                symptom, error = answers.compare(actual, expected, ignored, record["input_size"])
                if error:
                    self._differ(key, call, label, symptom, error, record["floor"], str(tensor.dtype))
                if f"{key} {label}" in self._plan.spoilt and symptom != "wrong-shape":
                    answers.spoil(tensor, actual, expected, ignored)

    def _differ(
        self,
        key: str,
        call: Call,
        label: str,
        symptom: str | None,
        error: float,
        floor: float = 0,
        dtype: str = "",
    ) -> None:
        self._journal.note("difference", [f"{key} {label}", call.name, label, dtype, symptom, error, floor])
