"""Moves an input to the nearest one that a problem's `where` allows."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from mutkern.corpus.domain import Dim
from mutkern.corpus.recipe import Recipe, is_dense

if TYPE_CHECKING:
    from mutkern.corpus.problem import Problem

# How many sizes are tried for each dimension, if one, two or three of them change together.
_SIZES_TRIED = (600, 48, 14)


def legalised(problem: Problem, recipe: Recipe, *keep: str | None) -> Recipe:
    """Names every choice, and changes as few sizes as it can, those to `keep` last.

    The sizes stay as they are if no legal ones are near. Whoever runs an input must check `Form.allows`.
    """
    form = problem.form(recipe.choices)
    fixed = [name for name in problem.inputs if is_dense(problem, name)]
    spread = {
        n: replace(f, layout="padded") for n, f in recipe.fills if f.layout == "broadcast" and n in fixed
    }
    choices = () if form is problem else form.chosen
    if spread or choices != recipe.choices:
        recipe = replace(recipe, choices=choices).with_fills(spread)
    if form.allows(dims := dict(recipe.dims)):
        return recipe
    assert form.declared.where is not None
    related = [name for name in inspect.signature(form.declared.where).parameters if name in dims]
    most_work, too_large = max(problem.max_work, 2 * recipe.work), []
    for free in ([name for name in related if name not in keep], related):
        for changes in _changes(problem, dims, free):
            if legal := [recipe.with_dims(change) for change in changes if form.allows(dims | change)]:
                if affordable := [other for other in legal if other.work <= most_work]:
                    return min(affordable, key=lambda other: _distance(dims, dict(other.dims)))
                too_large += legal
    return min(too_large, key=lambda other: other.work, default=recipe)


def _changes(
    problem: Problem, dims: Mapping[str, int], names: Collection[str]
) -> Iterator[Iterator[dict[str, int]]]:
    """Yields the changes of one dimension, then those of two, and then those of three."""
    for count, tried in enumerate(_SIZES_TRIED, 1):
        near = {name: _near(problem.dims[name], dims[name], dims.values())[:tried] for name in names}
        yield (
            dict(zip(group, sizes, strict=True))
            for group in itertools.combinations(names, count)
            for sizes in itertools.product(*map(near.__getitem__, group))
        )


def _near(dim: Dim, size: int, others: Collection[int]) -> list[int]:
    """Returns sizes that may satisfy a relation, the likeliest first."""
    close = [size + sign * step * dim.multiple_of for step in range(1, 256) for sign in (1, -1)]
    derived = [n for other in others for n in (other + 1, other - 1, 2 * other, other // 2)]
    products = [a * b for a, b in itertools.combinations(others, 2)]
    powers = [2**n for n in range(dim.high.bit_length())]
    sizes = (*close[:4], *others, dim.low, *derived, *products, *powers, sum(others) - size, *close)
    return list(dict.fromkeys(map(dim.nearest, sizes)))


def _distance(old: Mapping[str, int], new: Mapping[str, int]) -> float:
    """Sizes of 0, sizes of 1 and equal sizes satisfy most relations, but hide faults, so they count extra."""
    changed = [name for name in old if old[name] != new[name]]
    steps = sum(abs(math.log((new[name] + 1) / (old[name] + 1))) for name in changed)
    repeats = len(set(old.values())) - len(set(new.values()))
    return steps + sum({0: 100, 1: 1}.get(new[name], 0) for name in changed) + max(repeats, 0) / 4
