"""The comment that says what an input of a suite is for."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

from mutkern.corpus.problem import Problem
from mutkern.corpus.recipe import Recipe, TensorFill
from mutkern.suite.extremes import MIXED, extremes
from mutkern.witness.state import Classification
from mutkern.words import VALUES, count, listed

_SIZES = {
    "very long": "very long",
    "long": "long",
    "ragged": "past the edge of a tile",
    "least": "at the least size",
    "below a tile": "short of one tile",
}


def purpose(problem: Problem, case: Recipe, caught: Sequence[Classification], is_first: bool) -> str:
    reached, traits = extremes(problem, case), collections.defaultdict(list)
    for name in problem.dims:
        if kind := next((kind for kind in _SIZES if (name, kind) in reached), None):
            traits[_SIZES[kind]].append(name)
    for name in problem.inputs:
        if values := _values(case.fill(name)):
            traits[values].append(name)
    if strided := [name for name in problem.inputs if _is_strided(problem, case, name)]:
        traits["not contiguous"] = strided
    said = (
        "; ".join(f"{_named(problem, names)} {trait}" for trait, names in traits.items())
        or "Whole tiles of uniform values"
    )
    said = said.replace("every", "Every", 1) if said.startswith("every ") else said
    if not caught:
        return f"{said}. It is for what no injected fault stands for, or for a second shape."
    rules = [rule for rule, _ in collections.Counter(fault.mutant.rule for fault in caught).most_common(3)]
    faults = count(len(caught), "injected fault") + ("" if is_first else " that the inputs above miss")
    return f"{said}. Catches {faults}, such as {listed(rules)}."


def _named(problem: Problem, names: list[str]) -> str:
    return "every tensor" if len(names) > 2 and names == list(problem.inputs) else listed(names)


def _is_strided(problem: Problem, case: Recipe, name: str) -> bool:
    return (
        case.fill(name).layout != "contiguous" and math.prod(problem.inputs[name].sizes(dict(case.dims))) > 1
    )


def _values(fill: TensorFill) -> str:
    kind = {MIXED: "with many kinds of value", "uniform": ""}.get(fill.pattern, VALUES.get(fill.pattern))
    size = "" if fill.scale > 0.5 else "small" if fill.scale > 2.0**-8 else "tiny"
    return " and ".join(filter(None, (size, kind)))
