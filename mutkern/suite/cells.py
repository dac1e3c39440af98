"""A worker's job: one variant on some candidate inputs, run by the very code that a checker would hold."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from types import ModuleType
from typing import Any

from mutkern import cache
from mutkern.corpus.modules import execute, local_imports
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import Recipe
from mutkern.device.base import KernelHang, RunOptions, cannot_judge
from mutkern.device.runner import Runner
from mutkern.suite.codegen import case_source
from mutkern.witness.context import ProblemContext
from mutkern.witness.measure import MEASURES, Errors, ratio_to
from mutkern.workers.checkpoint import Checkpoint


@dataclass(frozen=True)
class Cell:
    errors: Errors  # infinite if it is rejected at any tolerance
    steps: int = 0
    size: float = 0.0  # of the right answer, which tells whether two draws give the same

    def exceeds(self, noise: Errors) -> float:
        """By what factor."""
        return ratio_to(self.errors, noise)


def fill_cells(
    checkpoint: Checkpoint,
    context: ProblemContext,
    harness: str,
    program: Program,
    cases: Sequence[Recipe],
    enough: Mapping[Recipe, Errors],
) -> dict[Recipe, Cell]:
    """Stops at the first case on which the errors are above `enough`."""
    judge = context.judge()
    runner = judge.runner(program)
    prefix, cells = cache.digest(context.cache_key, harness, program.sources), {}

    def cached(case: Recipe) -> Cell:
        key = cache.digest(prefix, text := case_source(judge.problem, case, {}))
        if (data := cache.get("cells", key)) is not None:
            errors, *rest = json.loads(data)
            return Cell(tuple(errors), *rest)
        cell = _run(_load(context, harness), runner, text, MEASURES * len(judge.problem.outputs))
        cache.put("cells", key, json.dumps(astuple(cell)).encode())
        return cell

    for case in cases:
        cells[case] = checkpoint.get_or_run(case, functools.partial(cached, case))
        if case in enough and cells[case].exceeds(enough[case]) > 1:
            break
    return cells


@functools.lru_cache(maxsize=1)
def _load(context: ProblemContext, harness: str) -> ModuleType:
    with local_imports(context.folder):
        module = execute(harness, "<suite>", "mutkern_suite")
    vars(module)["parse_case"] = functools.cache(lambda text: eval(text.strip(), vars(module)))
    return module


def _run(module: ModuleType, runner: Runner, text: str, measures: int) -> Cell:
    case, steps = module.parse_case(text), []

    def kernel(*inputs: Any) -> Any:
        result, trace = runner(inputs, RunOptions(seed=1))
        steps.append(trace.cost)
        return result

    try:
        size = sum(float(y.double().flatten()[::2].abs().sum()) for y in module.expected(case, 0))
        with runner.session():
            errors = [error for _, own in module.measure(kernel, case, [0], "cpu") for error in own]
    except (Exception, KernelHang) as error:
        if cannot_judge(error):
            raise
        return Cell((math.inf,) * measures)
    return Cell(tuple(math.inf if math.isnan(error) else error for error in errors), sum(steps), size)
