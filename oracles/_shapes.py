"""Small sizes of the kind that a protocol uses upstream: round, odd, or a mix of both."""

import math

from mutkern import Problem
from mutkern.corpus.recipe import Recipe
from mutkern.corpus.relations import legalised
from mutkern.corpus.sizes import names_in

Sizes = dict[str, int]


def round_sizes(problem: Problem, tiles: int = 2) -> Sizes:
    """Sizes of whole tiles. A dimension without a tile gets 2, so that every stride matters."""
    return nearest_legal(problem, {n: tiles * dim.tile if dim.tile else 2 for n, dim in problem.dims.items()})


def odd_sizes(problem: Problem) -> Sizes:
    """Sizes slightly above one tile. A dimension without a tile gets 3."""
    dims = enumerate(problem.dims.items())
    return nearest_legal(problem, {n: dim.tile + 3 + 2 * i if dim.tile else 3 for i, (n, dim) in dims})


def workloads(problem: Problem) -> list[Sizes]:
    """Sizes as in model serving. Widths stay round, and batches and lengths are odd, round or minimal."""
    base, odd, free = round_sizes(problem), odd_sizes(problem), variable_dims(problem)
    least = {name: problem.dims[name].nearest(1) for name in free}
    batches = {name: size for name, size in least.items() if not problem.dims[name].tile}
    changes = ({name: odd[name] for name in free}, {} if batches == least else batches, least)
    found = [nearest_legal(problem, base | change) for change in changes]
    return [sizes for i, sizes in enumerate(found) if sizes not in found[:i]]


def variable_dims(problem: Problem) -> list[str]:
    """The dimensions that are not widths.

    A width is the last axis of a matrix, unless it is also the first axis of the first input.
    """
    shapes = [spec.axes for spec in problem.inputs.values() if spec.axes]
    widths = {name for axes in shapes if len(axes) > 1 for name in names_in(axes[-1])}
    leading = names_in(shapes[0][0]) if shapes else ()
    return [name for name in problem.dims if name in leading or name not in widths]


def nearest_legal(problem: Problem, wanted: Sizes) -> Sizes:
    """The legal sizes nearest to the wanted ones.

    While they exceed `max_work`, dimensions without a tile are reduced to 2, and then the others to one tile.
    """
    dims = problem.dims
    sizes = {name: dim.nearest(wanted[name]) for name, dim in dims.items()}
    for name in sorted(dims, key=lambda name: dims[name].tile is not None):
        if math.prod(sizes.values()) > problem.max_work:
            sizes[name] = min(sizes[name], dims[name].nearest(dims[name].tile or 2))
    return related(problem, sizes)


def related(problem: Problem, sizes: Sizes) -> Sizes:
    """The nearest sizes that the problem's `where` allows."""
    return sizes | dict(legalised(problem, Recipe(tuple(sizes.items()))).dims)
