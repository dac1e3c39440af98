"""The sizes that a suite's candidates have."""

from __future__ import annotations

from collections.abc import Mapping

from mutkern.corpus.problem import Problem
from mutkern.corpus.recipe import Recipe
from mutkern.suite.extremes import LONG, MANY_TILES
from mutkern.witness.candidates import aligned, ragged, shrunk_to

KINDS_IN_A_MIX = 11


def most_work(problem: Problem) -> int:
    """Of a usual candidate."""
    usual = ragged(problem).work
    return max(usual, min(2 * problem.max_work, max(min(8 * usual, 2**19), 2**14)))


def wide(problem: Problem) -> Recipe:
    """Several of everything, and if there is room a row for each kind of value in a mix."""
    dims = problem.dims
    untiled = [name for name, dim in dims.items() if not dim.tile]
    counts = {1: [KINDS_IN_A_MIX], 2: [3, 4]}.get(len(untiled), [2, 3, 2])
    sizes = {name: 2 * dim.tile + 3 + 2 * i for i, (name, dim) in enumerate(dims.items()) if dim.tile}
    return _grown(
        problem, ragged(problem), sizes | {n: counts[i % len(counts)] for i, n in enumerate(untiled)}
    )


def shapes(problem: Problem) -> list[Recipe]:
    usual, tiled = wide(problem), {name: dim for name, dim in problem.dims.items() if dim.tile}
    found = [usual, ragged(problem), aligned(problem)]
    found.append(
        usual.with_dims({name: dim.nearest((dim.tile or 0) // 2 - 1) for name, dim in tiled.items()})
    )
    found.append(usual.with_dims({name: dim.low for name, dim in tiled.items()}))
    found.append(usual.with_dims({name: dim.low for name, dim in problem.dims.items()}))
    for name, dim in problem.dims.items():
        long = dim.nearest(max(LONG, 4 * dim.tile) + dim.tile + 3 if dim.tile else 67)
        found.append(ragged(problem).with_dims({name: long}))
        found[-1] = shrunk_to(problem, found[-1], most_work(problem), name)
    found = [shrunk_to(problem, shape, most_work(problem)) for shape in found]
    for name in problem.dims:
        found += _very_long(problem, name) + _corner(problem, name)
    return list(dict.fromkeys(found))


def _very_long(problem: Problem, name: str) -> list[Recipe]:
    """With the other dimensions short, or at their least, to make room."""
    dim, usual = problem.dims[name], ragged(problem)
    tile = dim.tile or 1
    end = dim.nearest(min(dim.high - 3 * (dim.high > 8 * tile > 8), (MANY_TILES + 1) * tile + 3))
    short = {n: d.nearest(d.tile // 2 + 1 if d.tile else 1) for n, d in problem.dims.items()}
    least = {n: d.low for n, d in problem.dims.items()}
    bases = [usual.with_dims(others | {name: end}) for others in (short, least)]
    fuller = (_grown(problem, base, {n: size for n, size in usual.dims if n != name}) for base in bases)
    return [shape for shape in fuller if shape.work <= min(4 * problem.max_work, 2**22)][: 1 + bool(dim.tile)]


def _corner(problem: Problem, name: str) -> list[Recipe]:
    """A tiled dimension at 1 leaves room for the others to be at their ends, as in decoding one token."""
    if not problem.dims[name].tile or problem.dims[name].low > 1:
        return []
    others = {n: dim for n, dim in problem.dims.items() if n != name}
    ends = {n: min(dim.high, MANY_TILES + 3) for n, dim in others.items() if dim.tile or dim.high > 8}
    start = ragged(problem).with_dims({name: 1})
    return [
        _grown(
            problem, start, dict(sorted(ends.items(), key=lambda e: not others[e[0]].tile)), problem.max_work
        )
    ]


def _grown(problem: Problem, recipe: Recipe, sizes: Mapping[str, int], limit: int = 0) -> Recipe:
    """Each of these sizes in turn, if there is room for it."""
    for name, size in sizes.items():
        if (larger := recipe.with_dims({name: problem.dims[name].nearest(size)})).work <= (
            limit or most_work(problem)
        ):
            recipe = larger
    return recipe
