"""Looks for an input on which one variant is wrong."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from mutkern.corpus.recipe import Recipe
from mutkern.device.runner import Runner
from mutkern.witness.candidates import long_inputs, sequences, shared_pool, vary
from mutkern.witness.judge import Judge, Ruling
from mutkern.witness.measure import SEVERE

DEFAULT_BUDGET = 200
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


def search(
    judge: Judge, runner: Runner, state: Search, budget: int, try_long_inputs: bool
) -> tuple[Search, Recipe | None, Ruling]:
    """The new state, and a witness with its ruling if one was found.

    A mild witness does not end the pass through the pool, so that severities can be compared.
    """
    pool = _pool(judge)
    if runner.program.cheat:
        pool = [pool[0], *sequences(judge.problem), *pool[1:]]
    long = _affordable_long_inputs(judge) if try_long_inputs else []
    state, witness, verdict = replace(state, budget=max(budget, state.budget)), None, Ruling()
    while state.tried < budget and verdict.severity <= SEVERE:
        if state.tried < len(pool):
            recipe = pool[state.tried]
        elif witness is None and state.tried < len(pool) + len(long):
            recipe = long[state.tried - len(pool)]
        elif witness is None:
            # Variants whose outputs never change all take the same walk, and so share its references.
            recipe = _step(judge, state.best or pool[0], state.tried)
        else:
            break
        ruling = judge.rule(runner, recipe, above=verdict.severity)
        state = replace(
            state,
            tried=state.tried + 1,
            changes_bits=state.changes_bits or ruling.changes_bits,
            stray_access=state.stray_access or ruling.stray_access,
        )
        if ruling.symptom:
            witness, verdict = recipe, ruling
        elif ruling.score >= state.score:  # taking ties lets it wander while the outputs never change
            state = replace(state, best=recipe, score=ruling.score)
    return (state if witness is None else replace(state, best=None, score=0.0)), witness, verdict


@functools.lru_cache(maxsize=2)
def _pool(judge: Judge) -> list[Recipe]:
    return shared_pool(judge.problem)


@functools.lru_cache(maxsize=1024)
def _step(judge: Judge, start: Recipe, number: int) -> Recipe:
    return vary(judge.problem, start, str(number))


@functools.lru_cache(maxsize=2)
def _affordable_long_inputs(judge: Judge) -> list[Recipe]:
    pairs = zip(long_inputs(judge.problem, 1), long_inputs(judge.problem, _LONG_FACTOR), strict=True)
    return [
        long
        for usual, long in pairs
        if (case := judge.case(usual)) and all(seen.trace.cost < _DEAR for seen in case.originals.values())
    ]
