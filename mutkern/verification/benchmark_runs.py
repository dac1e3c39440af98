"""Runs one KernelBench solution at any size, on the device and with the weights that suit that size."""

from __future__ import annotations

import functools
import math
from dataclasses import asdict, replace
from typing import Any

from mutkern import cache
from mutkern.device import open_device
from mutkern.errors import MutkernError, describe
from mutkern.imported.declaration import Declaration
from mutkern.imported.kernelbench_declare import Fit, convolves, declare, origin_of
from mutkern.imported.solution_text import uses_half, uses_tf32
from mutkern.verification.own_inputs import Outcome, OwnInput, OwnInputs
from mutkern.verification.sizes import Ladder, Size
from mutkern.verification.task import Benchmark, Task
from mutkern.workers.checkpoint import Checkpoint

# In units of `Shapes.work`: the most at which the reference runs on the CPU although there is a GPU, and the
# most for one run in the simulator.
LIGHT, _MOST_SIMULATED = 2**21, 2**29
_MOST_SEARCHED = 2**22  # elements of the inputs and outputs


class BenchmarkRuns:
    """Each run is kept in the checkpoint, as it may break the GPU's context."""

    def __init__(self, checkpoint: Checkpoint, task: Task, deadline: float = math.inf) -> None:
        assert isinstance(task.problem, Benchmark)
        self._checkpoint, self._task = checkpoint, task
        self._benchmark, self._device = task.problem, open_device(task.target)
        try:
            self.ladder = Ladder(self._benchmark, task.text)
            self._first = next(self.ladder.reduced())
            if self.is_searchable(self._first):
                self.smallest = self.declare(Fit(self._first.constants, runs_on=self._place(self._first)))
            else:  # nothing can be learned of its model cheaply
                origin = origin_of(self._benchmark.source, "cpu", "cpu")
                self.smallest = Declaration("", "", origin, tf32=self._allows_tf32(True))
        except Exception as error:
            raise MutkernError(describe(error, self._benchmark.path)) from None
        self.own_inputs = OwnInputs(
            task.program, self._benchmark.source, self._device, self.smallest.tf32, self.smallest.origin
        )
        self.own_inputs.deadline = deadline

    def _allows_tf32(self, is_convolution: bool) -> bool:
        if policy := self._task.rules.precision:
            return policy not in ("float32", "float64")
        # On a GPU the benchmark's own convolutions use TF32, whose products are as precise as those of fp16.
        return uses_tf32(self._task.text) or (is_convolution and uses_half(self._task.text))

    def declare(self, fit: Fit) -> Declaration:
        benchmark = self._benchmark

        def make() -> dict[str, Any]:
            declared = declare(benchmark.name, benchmark.source, fit, benchmark.settings)
            return asdict(declared) | {"convolves": convolves(declared.origin)}

        settings = repr(
            (benchmark.settings.sizes, benchmark.settings.ranges, benchmark.settings.max_elements)
        )
        given = (
            benchmark.name,
            benchmark.source,
            settings,
            fit.sizes,
            fit.runs_on,
            fit.pairing.varied_in_model,
        )
        data = cache.remember("declared", cache.digest(given, cache.code_version("imported")), make)
        is_convolution = data.pop("convolves")
        return Declaration(**data | {"tf32": self._allows_tf32(is_convolution)})

    def _place(self, size: Size) -> str:
        return "cpu" if self._device.is_simulated or size.shapes.work <= LIGHT else "cuda"

    def is_searchable(self, size: Size) -> bool:
        tensors = max(size.shapes.elements - size.shapes.parameters, size.shapes.largest // 16)
        is_small = tensors <= _MOST_SEARCHED * (8 if size.constants == self._first.constants else 1)
        return is_small and not (self._device.is_simulated and size.shapes.work > _MOST_SIMULATED)

    def run(self, given: OwnInput) -> Outcome:
        return self._checkpoint.get_or_run(repr(given), functools.partial(self.own_inputs.run, given))

    def at(self, size: Size) -> Outcome:
        """Runs the solution with its own weights, and if that fails, with the model's."""
        place, mode = self._place(size), self._benchmark.settings.weights
        given = OwnInput(size.constants, mode == "copy", "cpu" if self.is_searchable(size) else place, place)
        known = next(
            (o.input for o in self._checkpoint.results.values() if getattr(o, "is_right", False)), None
        )
        outcome = self.run(replace(given, copies=known.copies) if known else given)
        if outcome.symptom and mode is None and outcome.pairing.differs and not outcome.input.copies:
            copied = self.run(replace(given, copies=True))
            outcome = copied if copied.pairing.copied or copied.pairing.is_guessed else outcome
        # A GPU draws other numbers than the CPU if the solution divides its weights up in another way.
        if outcome.symptom and outcome.input.builds_on == "cuda" and outcome.pairing.has_others:
            outcome = self.run(replace(outcome.input, builds_on="cpu"))
        return outcome

    def at_stated_size(self) -> Outcome | None:
        size = self.ladder.stated
        is_due = not self._device.is_simulated or self.is_searchable(size)
        return self.at(size) if is_due else None
