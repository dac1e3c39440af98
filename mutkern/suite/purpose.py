"""Writes the comment that explains one input of an emitted checker."""

import collections
import math
from collections.abc import Sequence

from mutkern.corpus.problem import Problem
from mutkern.corpus.recipe import Recipe, TensorFill
from mutkern.suite.extremes import MIXED, extremes
from mutkern.witness.state import Classification
from mutkern.words import VALUES, count, listed

_SIZES = {
    "empty": "empty",
    "very long": "very long",
    "long": "long",
    "ragged": "past the edge of a tile",
    "least": "at the least size",
    "below a tile": "short of one tile",
}


def purpose(problem: Problem, case: Recipe, caught: Sequence[Classification], is_first: bool) -> str:
    """Describes an input, and the faults that it detects and no earlier input does."""
    reached, traits = extremes(problem, case), collections.defaultdict(list)
    for name in problem.dims:
        if kind := next((kind for kind in _SIZES if (name, kind) in reached), None):
            traits[_SIZES[kind]].append(name)
    given = problem.form(case.choices).inputs
    for name in given:
        if values := _values(case.fill(name)):
            traits[values].append(name)
    if strided := [name for name in given if _is_strided(problem, case, name)]:
        traits["not contiguous"] = strided
    parts = [f"{_named(problem, names, i == 0)} {trait}" for i, (trait, names) in enumerate(traits.items())]
    said = "; ".join(parts) or "Whole tiles of uniform values"
    said += "".join(f"; {name}={label}" for name, label in case.choices)
    said += f"; after {count(case.earlier_calls, 'earlier call')}" * (case.earlier_calls > 0)
    if not caught:
        return f"{said}. Catches no further injected fault, but covers another shape or extreme."
    rules = [rule for rule, _ in collections.Counter(fault.mutant.rule for fault in caught).most_common(3)]
    faults = count(len(caught), "injected fault") + ("" if is_first else " that the inputs above miss")
    return f"{said}. Catches {faults}, such as {listed(rules)}."


def _named(problem: Problem, names: list[str], starts_sentence: bool) -> str:
    every = "Every tensor" if starts_sentence else "every tensor"
    return every if len(names) > 2 and names == list(problem.inputs) else listed(names)


def _is_strided(problem: Problem, case: Recipe, name: str) -> bool:
    elements = math.prod(problem.inputs[name].sizes(dict(case.dims)))
    return elements > 1 and case.fill(name).layout != "contiguous"


def _values(fill: TensorFill) -> str:
    kind = {MIXED: "with many kinds of value", "uniform": ""}.get(fill.pattern, VALUES.get(fill.pattern))
    size = "" if fill.scale > 0.5 else "small" if fill.scale > 2.0**-8 else "tiny"
    return " and ".join(filter(None, (size, kind, fill.non_finite and f"in part {fill.non_finite}")))
