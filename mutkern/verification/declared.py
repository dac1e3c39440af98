"""Judges a candidate for a declared problem. The problem's other implementations measure the noise."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from mutkern import cache
from mutkern.corpus.loader import LoadedProblem, load_problem
from mutkern.corpus.problem import Problem
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import Recipe
from mutkern.device import open_device
from mutkern.errors import MutkernError
from mutkern.model import FaultKind
from mutkern.mutate.mutants import make_mutants
from mutkern.mutate.rule_files import load_rules
from mutkern.subjects.library.precision import precision_named
from mutkern.verification.finding import Finding
from mutkern.verification.judge import CandidateJudge, Setting
from mutkern.verification.search import check_kernel_use, require_it_runs, search_for_witness
from mutkern.verification.task import Task
from mutkern.witness.candidates import sequences, shared_pool
from mutkern.witness.context import ProblemContext
from mutkern.witness.no_reference import with_reference
from mutkern.witness.store import Store

_CLIMBED = 100  # inputs after the standard ones


def judge_for(task: Task) -> CandidateJudge:
    assert isinstance(task.problem, Path)
    whole, device = load_problem(task.problem), open_device(task.target)
    others = tuple(original for original in whole.originals if not _is_same(original, task.program))
    if whole.problem.reference is None and not others:
        raise MutkernError("the problem has no reference, and no other implementation to compare with")
    loaded = with_reference(replace(whole, originals=others), device)
    if name := task.rules.precision:
        loaded = replace(loaded, problem=replace(loaded.problem, precision=precision_named(name)))
    digest = cache.digest(whole.digest, [original.sources for original in others], name, "candidate")
    key = ProblemContext(whole.folder, digest, (), task.target).cache_key
    return CandidateJudge(Setting(loaded, _calibrators(whole, others), key, task.program), device)


def _is_same(original: Program, candidate: Program) -> bool:
    return {text for _, text in original.sources} <= {text for _, text in candidate.sources}


def _calibrators(loaded: LoadedProblem, originals: Sequence[Program]) -> Iterator[Program]:
    mutants = make_mutants(loaded, load_rules([]))
    yield from (mutant.program for mutant in mutants if mutant.calibrates and mutant.original in originals)


def standard_inputs(judge: CandidateJudge) -> list[Recipe]:
    """The search's standard inputs, and those that the problem's own mutants have needed besides."""
    problem, (first, *pool) = judge.problem, shared_pool(judge.problem)
    stored = [r for r in Store(judge.loaded).witnesses if r.is_legal(problem) and not r.needs_gpu]
    recipes = dict.fromkeys([first, *pool[:8], *sequences(problem), *pool, *stored])
    return sorted(recipes, key=lambda recipe: recipe.work > 2 * first.work)


def examine(task: Task, finding: Finding, deadline: float) -> Finding:
    judge = judge_for(task)
    require_it_runs(judge, finding)
    for recipe, seen in judge.tried.items():
        if seen.symptom and judge.device.is_broken():  # after a crash, a GPU runs no search in this process
            finding.result.inputs_tried = len(judge.tried)
            return finding.wrong(recipe, seen.symptom, seen.detail, seen.severity, FaultKind.OTHER_INPUTS)
    if not finding.is_settled:
        judge.deadline, pool = deadline, standard_inputs(judge)
        search_for_witness(judge, finding, pool, task.rules.budget or len(pool) + _CLIMBED)
    if not finding.is_settled:
        judge.deadline = float("inf")
        check_kernel_use(judge, finding, task.rules.require_kernel)
    if finding.result.kind is FaultKind.LESS_PRECISE and isinstance(finding.witness, Recipe):
        _note_narrow_tensors(judge.problem.form(finding.witness.choices), finding)
    return finding


def _note_narrow_tensors(form: Problem, finding: Finding) -> None:
    """PyTorch rounds after every operator, which a problem in 16 bits does not allow unless it says so."""
    arithmetic, dtypes = form.precision.arithmetic, [spec.dtype for spec in form.inputs.values()]
    for name in ("bfloat16", "float16"):
        if getattr(torch, name) in dtypes and torch.finfo(getattr(torch, name)).eps > form.precision.epsilon:
            return finding.note(
                f"The problem asks for {arithmetic} arithmetic. --precision {name} allows less."
            )
    return None
