"""The kill matrix: the errors of variants on candidate inputs, measured only when they are needed.

A worker measures each cell with the same code that the emitted checker will hold.
"""

import functools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mutkern import cache
from mutkern.corpus.forms import Form
from mutkern.corpus.modules import execute, local_imports
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import Recipe
from mutkern.device import any_broken
from mutkern.device.base import KernelHang, RunOptions, cannot_judge
from mutkern.device.runner import Runner
from mutkern.errors import IncompleteError
from mutkern.suite.codegen import case_source
from mutkern.suite.emit import emit_harness
from mutkern.witness.context import ProblemContext
from mutkern.witness.measure import MEASURES, Errors, ratio_to
from mutkern.witness.reference import is_answer
from mutkern.witness.state import ProblemState
from mutkern.workers.checkpoint import Checkpoint
from mutkern.workers.pool import Failure

_CASES_IN_A_JOB = 12


class Cell(NamedTuple):
    """The result of one variant on one input."""

    errors: Errors  # infinite if the checker rejects the variant at any tolerance
    steps: int = 0
    checksum: float = 0.0  # of the expected output, to tell whether it changes with the seed


class Matrix:
    """The cells that have been measured for one problem."""

    def __init__(self, state: ProblemState) -> None:
        self.problem, self._state = state.loaded.problem, state
        self._harness = emit_harness(state.loaded)
        self.cells: dict[tuple[Program, Recipe], Cell] = {}

    def fill(
        self,
        label: str,
        wanted: Mapping[Program, Sequence[Recipe]],
        limits: Mapping[Recipe, Errors] = {},
        are_correct: bool = False,
    ) -> None:
        """Measures the wanted cells. With `limits`, a variant stops at the first input where it fails."""
        work = []
        for program, cases in wanted.items():
            known = {case: self.cells[program, case] for case in cases if (program, case) in self.cells}
            if any(_fails(cell, limits.get(case)) for case, cell in known.items()):
                continue
            missing = [case for case in dict.fromkeys(cases) if case not in known]
            size = len(missing) + 1 if limits else _CASES_IN_A_JOB
            work += [(program, missing[start : start + size]) for start in range(0, len(missing), size)]
        options = RunOptions(seed=1, any_order=are_correct)
        jobs = [(_measure_cells, self._state.context, self._harness, *item, limits, options) for item in work]
        results = self._state.pool.map(label, Checkpoint(any_broken).step, jobs)
        for (program, _), result in zip(work, results, strict=True):
            if isinstance(result, Failure):
                raise IncompleteError(f"{program.path}: cannot run a variant of it: {result.reason}")
            self.cells |= {(program, case): cell for case, cell in result.items()}


def _fails(cell: Cell, limits: Errors | None) -> bool:
    return limits is not None and ratio_to(cell.errors, limits) > 1


def _measure_cells(
    checkpoint: Checkpoint,
    context: ProblemContext,
    harness: str,
    program: Program,
    cases: Sequence[Recipe],
    limits: Mapping[Recipe, Errors],
    options: RunOptions,
) -> dict[Recipe, Cell]:
    """Runs one variant on some inputs, in a worker. Results are kept in the cache."""
    judge = context.judge()
    runner = judge.runner(program)
    prefix, cells = cache.digest(context.cache_key, harness, program.sources, options.any_order), {}

    def cached(case: Recipe) -> Cell:
        key = cache.digest(prefix, text := case_source(judge.problem, case, {}))
        if (data := cache.get("cells", key)) is not None:
            errors, *rest = json.loads(data)
            return Cell(tuple(errors), *rest)
        cell = _load(context, harness).run(runner, text, judge.problem.form(case.choices), options)
        cache.put("cells", key, json.dumps(cell).encode())
        return cell

    for case in cases:
        cells[case] = checkpoint.get_or_run(case, functools.partial(cached, case))
        if _fails(cells[case], limits.get(case)):
            break
    return cells


class _Harness:
    """The code that an emitted checker will hold, loaded in a worker."""

    def __init__(self, context: ProblemContext, source: str) -> None:
        with local_imports(context.folder):
            self._module = execute(source, "<suite>", "mutkern_suite")
        # The module caches inputs by the identity of the case, so equal texts must give one object.
        self._case = functools.cache(lambda text: eval(text.strip(), vars(self._module)))
        self._checksums: dict[str, float] = {}

    def run(self, runner: Runner, text: str, form: Form, options: RunOptions) -> Cell:
        case, steps = self._case(text), []

        def kernel(*inputs: Any, **arguments: Any) -> Any:
            result, trace = runner([x for x in inputs if x is not None], options, form)
            steps.append(trace.cost)
            return result

        try:
            if text not in self._checksums:
                self._checksums[text] = self._checksum(case, form)
            with runner.session():
                errors = [e for _, found in self._module.measure(kernel, case, [0], "cpu") for e in found]
        except (Exception, KernelHang) as error:
            if cannot_judge(error):
                raise
            return Cell((math.inf,) * MEASURES * len(form.outputs))
        errors = [math.inf if math.isnan(error) else error for error in errors]
        return Cell(tuple(errors), sum(steps), self._checksums[text])

    def _checksum(self, case: Any, form: Form) -> float:
        expected, inputs = self._module.expected(case, 0), [*self._module.make_inputs(case, 0).values()]
        for spec, y in zip(form.outputs.values(), expected, strict=True):
            self._module.require(is_answer(spec, y, inputs), "the reference has no answer")
        return sum(float(y.double().nan_to_num(0, 0, 0).flatten()[::2].abs().sum()) for y in expected)


_load = functools.lru_cache(maxsize=1)(_Harness)
