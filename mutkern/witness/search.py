"""Looks for an input on which one variant is wrong."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from mutkern.corpus.recipe import Recipe
from mutkern.device.runner import Runner
from mutkern.severity import SEVERE
from mutkern.witness.candidates import long_inputs, sequences, shared_pool, slimmed, vary
from mutkern.witness.judge import Judge, Ruling

DEFAULT_BUDGET = 200
# Most of the faults that the default budget misses are among the mutants whose outputs it saw change.
CLOSE_BUDGET = 800
# A dimension is tried at this many times the usual work, unless the usual already costs this many steps.
_LONG_FACTOR, _DEAR = 16, 2**18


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


@dataclass(frozen=True)
class Budget:
    usual: int
    if_bits_change: int
    long_inputs_first: bool = False  # after the pool, instead of after the default budget

    def of(self, state: Search) -> int:
        return self.if_bits_change if state.changes_bits else self.usual


def search(
    judge: Judge, runner: Runner, state: Search, budget: Budget
) -> tuple[Search, tuple[Recipe, ...], Ruling]:
    """The new state, any witnesses, and the ruling on the worst of them.

    A mild witness does not end the pass through the pool, so that severities can be compared.
    """
    inputs = _inputs(judge)
    pool = inputs.pool_for_cheats if runner.program.cheat else inputs.pool
    before_long = len(pool) if budget.long_inputs_first else max(len(pool), DEFAULT_BUDGET)
    witnesses: tuple[Recipe, ...] = ()
    verdict = Ruling()
    while state.tried < budget.of(state) and verdict.severity <= SEVERE:
        if state.tried < len(pool):
            recipe = pool[state.tried]
        elif witnesses:
            break
        elif state.tried >= before_long and state.tried < before_long + len(inputs.long):
            recipe = inputs.long[state.tried - before_long]
        else:
            # Variants whose outputs never change all take the same walk, and so share its references.
            recipe = inputs.step(state.best or pool[0], str(state.tried))
        ruling = judge.rule(runner, recipe, above=verdict.severity)
        state = replace(
            state,
            tried=state.tried + 1,
            changes_bits=state.changes_bits or ruling.changes_bits,
            stray_access=state.stray_access or ruling.stray_access,
        )
        if ruling.symptom:
            witnesses, verdict = (*(witnesses[:1] if ruling.severity <= SEVERE else ()), recipe), ruling
        elif ruling.score >= state.score:  # taking ties lets it wander while the outputs never change
            # A GPU does nothing else while a kernel sleeps, so there delays last for one step only.
            schedule = recipe.schedule if judge.device.is_simulated else "ordinary"
            state = replace(state, best=replace(recipe, schedule=schedule), score=ruling.score)
    state = replace(state, budget=max(budget.of(state), state.budget))
    if witnesses:
        witnesses = tuple(dict.fromkeys((_cheapest(judge, runner, witnesses[0], verdict), witnesses[-1])))
        severity = verdict.severity if verdict.severity <= SEVERE else 0.0
        state = replace(state, best=None, score=0.0, severity=severity)
    return state, witnesses, verdict


def _cheapest(judge: Judge, runner: Runner, first: Recipe, worst: Ruling) -> Recipe:
    """The witness that audits replay. Many faults share their first, and so one measurement of its noise."""
    slim = slimmed(judge.problem, first)
    if slim == first or judge.device.is_broken():
        return first
    ruling = judge.rule(runner, slim)
    return slim if ruling.symptom and (ruling.severity > SEVERE) == (worst.severity > SEVERE) else first


class _Inputs:
    """What the searches for one problem's variants have in common."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self.pool = shared_pool(judge.problem)
        self.pool_for_cheats = [self.pool[0], *sequences(judge.problem), *self.pool[1:]]
        self.step = functools.lru_cache(maxsize=1024)(functools.partial(vary, judge.problem))

    @functools.cached_property
    def long(self) -> list[Recipe]:
        judge = self._judge
        pairs = zip(long_inputs(judge.problem, 1), long_inputs(judge.problem, _LONG_FACTOR), strict=True)
        return [
            long
            for usual, long in pairs
            if (case := judge.case(usual)) and all(run.trace.cost < _DEAR for run in case.originals.values())
        ]


_inputs = functools.lru_cache(maxsize=2)(_Inputs)
