"""The inputs from which the study's suites are chosen, and the workers' jobs that try them.

An input's name says nothing of sizes or tensors, so it means something for every problem.
"""

import functools
from dataclasses import replace
from typing import Any

from mutkern.corpus import edges, parameters
from mutkern.corpus.problem import Problem
from mutkern.corpus.recipe import Recipe, TensorFill
from mutkern.device import any_broken
from mutkern.imported.convert import Converted
from mutkern.mutate.mutants import Mutant
from mutkern.report.schema.verification import Verified
from mutkern.selection import Catalogue
from mutkern.verification import isolation
from mutkern.verification.benchmark import Examination, Fitted, judge_for
from mutkern.verification.finding import Finding
from mutkern.verification.screening import Screened, with_default_precision
from mutkern.verification.task import Task
from mutkern.witness.context import ProblemContext
from mutkern.workers.checkpoint import Checkpoint

ORDINARY = "uniform"  # over the whole legal range. Every suite has it
_PATTERNS = ("positive", "negative", "extreme", "negative-extreme", "least", "magnitudes", "sparse", "offset")


def named_inputs(problem: Problem) -> dict[str, Recipe]:
    first = edges.ragged(problem)
    fills = {pattern: TensorFill(pattern) for pattern in (*_PATTERNS, "ties")}
    fills |= {f"scaled by 2^-{bits}": edges.scaled_down(bits) for bits in (6, 15)}
    named = {ORDINARY: first} | {name: edges.filled(problem, first, fill) for name, fill in fills.items()}
    named |= {f"{kind} parameters": replace(first, parameters=kind) for kind in parameters.kinds_of(problem)}
    named |= {f"{order} schedule": replace(first, schedule=order) for order in ("forward", "reverse")}
    return named | {"huge poison": replace(first, poison="huge")}


def make_mutants(corpus: Converted) -> None:
    """Puts them into the cache, so that the controller need not make them."""
    Catalogue.load(corpus, ())


def inputs_exposing_fault(context: ProblemContext, mutant: Mutant) -> Any:
    return Checkpoint(any_broken).step(_exposing_fault, context, mutant)


def _exposing_fault(checkpoint: Checkpoint, context: ProblemContext, mutant: Mutant) -> list[str]:
    """No other input matters if the ordinary one exposes it. The noise comes from each input alone."""
    judge, names = context.judge(), []
    runner = judge.runner(mutant.program)
    for name, recipe in named_inputs(judge.problem).items():
        if checkpoint.get_or_run(name, functools.partial(judge.check, runner, recipe, quick=True)).symptom:
            names.append(name)
        if names == [ORDINARY]:
            break
    return names


def inputs_exposing_solution(task: Task, sizes: dict[str, int]) -> Any:
    """Fits a wrong solution at the sizes of its witness. If those are too large, it takes smaller ones."""
    return Checkpoint(any_broken).step(_exposing_solution, task, sizes)


def _exposing_solution(
    checkpoint: Checkpoint, task: Task, sizes: dict[str, int]
) -> tuple[Screened, list[str]] | None:
    with isolation.one_candidate():
        examination = Examination(checkpoint, task, Finding(Verified(candidate=task.name)))
        fitted: Fitted | None = examination.fit_at(sizes)
        if fitted is None:
            return None
        judge, names = judge_for(task, fitted), []
        runner = judge.new_runner()
        for name, recipe in named_inputs(judge.problem).items():
            if checkpoint.get_or_run(name, functools.partial(judge.check, runner, recipe)).symptom:
                names.append(name)
        return with_default_precision(Screened(fit=fitted.fit, declared=fitted.declared)), names
