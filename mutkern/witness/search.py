"""Looks for an input on which one variant is wrong."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mutkern.corpus.edges import slimmed
from mutkern.corpus.recipe import Recipe
from mutkern.device.runner import Runner
from mutkern.model import SEVERE
from mutkern.witness.candidates import long_inputs, one_size_pool, sequences, shared_pool, vary
from mutkern.witness.judge import Judge, Judgement

DEFAULT_BUDGET = 200
# Most of the faults that the default budget misses are among the mutants whose outputs it saw change.
CLOSE_BUDGET = 800
# The same two where only the values can vary.
ONE_SIZE_BUDGET, ONE_SIZE_CLOSE_BUDGET = 24, 40
# A dimension is tried at this many times the usual work, unless the usual already costs this many steps.
_LONG_FACTOR, _EXPENSIVE = 16, 2**18


@dataclass(frozen=True)
class Search:
    """How far a search has got. A step depends only on this, so resuming equals never stopping."""

    budget: int = 0
    tried: int = 0
    best: Recipe | None = None  # the closest call so far
    score: float = 0.0
    changes_bits: bool = False
    stray_access: bool = False
    severity: float = 0.0  # of a mild fault: the largest error in the pool
    discarded: int = 0  # how many of the inputs tried could not tell right from wrong


@dataclass(frozen=True)
class Budget:
    """How many inputs a search may try."""

    usual: int
    if_bits_change: int
    long_inputs_first: bool = False  # after the pool, instead of after the default budget

    def of(self, progress: Search) -> int:
        return self.if_bits_change if progress.changes_bits else self.usual


def search(
    judge: Judge, runner: Runner, progress: Search, budget: Budget, pool: Sequence[Recipe] = ()
) -> tuple[Search, tuple[Recipe, ...], Judgement]:
    """Searches for a witness. Returns the new state, any witnesses, and the judgement on the worst.

    A mild witness does not end the pass through the pool, so that severities can be compared. `pool` replaces
    the standard inputs.
    """
    inputs = _inputs(judge)
    keeps_state = runner.program.cheat or judge.problem.max_calls > 1
    if not pool and judge.loaded.has_one_size:
        pool = one_size_pool(judge.problem, runner.program)
    pool = pool or (inputs.with_sequences if keeps_state else inputs.pool)
    before_long = len(pool) if budget.long_inputs_first else max(len(pool), DEFAULT_BUDGET)
    witnesses: tuple[Recipe, ...] = ()
    verdict = Judgement()
    while progress.tried < budget.of(progress) and verdict.severity <= SEVERE:
        if progress.tried < len(pool):
            recipe = pool[progress.tried]
        elif witnesses:
            break
        elif progress.tried >= before_long and progress.tried < before_long + len(inputs.long):
            recipe = inputs.long[progress.tried - before_long]
        else:
            # Variants whose outputs never change all take the same walk, and so share its references.
            recipe = inputs.step(progress.best or pool[0], str(progress.tried))
        if recipe.history and not runner.program.cheat:  # a sequence starts from the initial state
            runner = judge.runner(runner.program)
        judgement = judge.check(runner, recipe, above=verdict.severity)
        if judgement.symptom and not judge.device.is_broken():
            recipe, judgement = _from_fresh_state(judge, runner, recipe)
            runner = judge.runner(runner.program)
        progress = replace(
            progress,
            tried=progress.tried + 1,
            discarded=progress.discarded + judgement.is_discarded,
            changes_bits=progress.changes_bits or judgement.changes_bits,
            stray_access=progress.stray_access or judgement.stray_access,
        )
        if judgement.symptom:
            witnesses, verdict = (*(witnesses[:1] if judgement.severity <= SEVERE else ()), recipe), judgement
        elif judgement.score >= progress.score:  # taking ties lets it wander while the outputs never change
            recipe = recipe if runner.program.cheat else recipe.first_call
            # A GPU does nothing else while a kernel sleeps, so there delays last for one step only.
            schedule = recipe.schedule if judge.device.is_simulated else "ordinary"
            progress = replace(progress, best=replace(recipe, schedule=schedule), score=judgement.score)
    progress = replace(progress, budget=max(budget.of(progress), progress.budget))
    if witnesses:
        witnesses = tuple(dict.fromkeys((_cheapest(judge, runner, witnesses[0], verdict), witnesses[-1])))
        severity = verdict.severity if verdict.severity <= SEVERE else 0.0
        progress = replace(progress, best=None, score=0.0, severity=severity)
    return progress, witnesses, verdict


def _from_fresh_state(judge: Judge, used: Runner, recipe: Recipe) -> tuple[Recipe, Judgement]:
    """Runs an input on a newly loaded variant, as a replay will.

    The search keeps one variant loaded, so an earlier input may have left the state that made this one fail.
    The witness is then a sequence of calls, if any of the usual ones shows the fault.
    """
    histories = (
        [] if recipe.history else [(other.history, other.earlier_calls) for other in sequences(judge.problem)]
    )
    for candidate in (
        recipe,
        *(replace(recipe, history=kind, earlier_calls=calls) for kind, calls in histories),
    ):
        if (judgement := judge.check(judge.runner(used.program), candidate)).symptom:
            return candidate, judgement
    return recipe, Judgement(changes_bits=True)


def _cheapest(judge: Judge, runner: Runner, first: Recipe, worst: Judgement) -> Recipe:
    """The witness that audits replay. Many faults share their first, and so one measurement of its noise."""
    slim = slimmed(judge.problem, first)
    if slim == first or judge.device.is_broken():
        return first
    judgement = judge.check(judge.runner(runner.program), slim)
    return slim if judgement.symptom and (judgement.severity > SEVERE) == (worst.severity > SEVERE) else first


class _Inputs:
    """What the searches for one problem's variants have in common."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self.pool = shared_pool(judge.problem)
        self.with_sequences = [self.pool[0], *sequences(judge.problem), *self.pool[1:]]
        self.step = functools.lru_cache(maxsize=1024)(functools.partial(vary, judge.problem))

    @functools.cached_property
    def long(self) -> list[Recipe]:
        judge = self._judge
        pairs = zip(long_inputs(judge.problem, 1), long_inputs(judge.problem, _LONG_FACTOR), strict=True)
        return [long for usual, long in pairs if judge.is_cheap(usual, _EXPENSIVE)]


_inputs = functools.lru_cache(maxsize=2)(_Inputs)
