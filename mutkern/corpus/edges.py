"""The edge cases of a problem's domain: the sizes and values at which kernels tend to go wrong.

The witness search, suites and `mutkern.testing` all choose their inputs from these. Each combines them in
its own way, because their budgets differ: hundreds of inputs, a handful, and a few dozen.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from mutkern.corpus.choices import Choices
from mutkern.corpus.domain import Tensor
from mutkern.corpus.problem import Problem, ragged_dims
from mutkern.corpus.recipe import Recipe, TensorFill
from mutkern.corpus.relations import legalised
from mutkern.corpus.sizes import names_in

WARP_SIZE = 32
MAX_BLOCK_SIZE = 1024
RESIDENT_BLOCKS = 128  # about as many as a GPU runs at once
KINDS_IN_A_MIX = 11  # a suite's "mixed" pattern has this many kinds of values
_USUAL_FORMS = 24


class Size(NamedTuple):
    """A size for a dimension with a tile, and one for a dimension without. None leaves the size as it is."""

    tiled: Callable[[int], int] | None
    untiled: int | None = None


SMALLEST = Size(lambda tile: 1, 1)
SMALLEST_IF_TILED = Size(lambda tile: 1)
SMALLEST_IF_UNTILED = Size(None, 1)
TWO_ELEMENTS = Size(lambda tile: 2, 2)
UNDER_HALF_A_TILE = Size(lambda tile: tile // 2 - 1)
OVER_HALF_A_TILE = Size(lambda tile: tile // 2 + 1)
WELL_OVER_HALF_A_TILE = Size(lambda tile: tile // 2 + 3)
UNDER_A_TILE = Size(lambda tile: tile - 1)
ONE_TILE = Size(lambda tile: tile)
OVER_A_TILE = Size(lambda tile: tile + 1)
TWO_TILES = Size(lambda tile: 2 * tile, 1)
OVER_TWO_TILES = Size(lambda tile: 2 * tile + 1, 5)
OVER_THREE_TILES = Size(lambda tile: 3 * tile + 1)
SEVERAL_WARPS = Size(lambda tile: max(5 * WARP_SIZE, 3 * tile))
OVER_NINE_TILES = Size(lambda tile: max(9 * tile + 1, 259), 35)
OVER_A_BLOCK = Size(lambda tile: max(MAX_BLOCK_SIZE, 4 * tile) + tile + 3, 67)
LARGEST = Size(lambda tile: sys.maxsize, sys.maxsize)

ONE_SIGN = [TensorFill(pattern) for pattern in ("positive", "negative", "extreme", "negative-extreme")]
ZEROS, AT_THE_END, EQUAL_TENSORS = TensorFill("least"), TensorFill("extreme"), TensorFill(shared_draw=True)


def scaled_down(bits: int) -> TensorFill:
    """Returns uniform values that use only 2^-bits of the legal range."""
    return TensorFill(scale=2.0**-bits)


TINY = [scaled_down(bits) for bits in (10, 15, 22)]


def resized(problem: Problem, recipe: Recipe, size: Size, *names: str) -> Recipe:
    """Gives the named dimensions, or all of them, the nearest legal size to `size`."""
    for name in names or problem.dims:
        dim = problem.dims[name]
        wanted = (size.tiled(dim.tile) if size.tiled else None) if dim.tile else size.untiled
        recipe = recipe if wanted is None else recipe.with_dims({name: dim.nearest(wanted)})
    return legalised(problem, recipe, *names)


def filled(problem: Problem, recipe: Recipe, fill: TensorFill) -> Recipe:
    """Gives every input tensor the same kind of values."""
    return recipe.with_fills(dict.fromkeys(problem.inputs, fill))


def ragged(problem: Problem) -> Recipe:
    """Returns the ordinary input of a problem: small, with each tiled dimension just past one tile."""
    return shrunk_to(problem, Recipe(tuple(ragged_dims(problem).items())), problem.max_work)


def aligned(problem: Problem) -> Recipe:
    """Returns an input that has only whole tiles, if `max_work` allows that."""
    return shrunk_to(problem, resized(problem, Recipe(()), TWO_TILES), problem.max_work)


def slimmed(problem: Problem, recipe: Recipe) -> Recipe:
    """Gives every dimension without a tile, such as a batch, its smallest size."""
    return resized(problem, recipe, SMALLEST_IF_UNTILED)


def wide(problem: Problem) -> Recipe:
    """Returns an input with several tiles and rows. If there is room, it has a row for each kind in a mix."""
    untiled = [name for name, dim in problem.dims.items() if not dim.tile]
    counts = {1: [KINDS_IN_A_MIX], 2: [3, 4]}.get(len(untiled), [2, 3, 2])
    sizes = {name: 2 * dim.tile + 3 + 2 * i for i, (name, dim) in enumerate(problem.dims.items()) if dim.tile}
    sizes |= {name: counts[i % len(counts)] for i, name in enumerate(untiled)}
    return grown_to(problem, ragged(problem), moderate_work(problem), sizes)


def moderate_work(problem: Problem) -> int:
    """Returns the work up to which an input is cheap enough for an ordinary test."""
    usual = ragged(problem).work
    return max(usual, min(2 * problem.max_work, max(min(8 * usual, 2**19), 2**14)))


def shrunk_to(problem: Problem, recipe: Recipe, max_work: int, *keep: str | None) -> Recipe:
    """Halves dimensions until the input is small enough: untiled ones first, and those to `keep` last."""
    dims = problem.dims
    for name in sorted(dims, key=lambda name: (name in keep, dims[name].tile is not None)):
        while recipe.work > max_work:
            size = dict(recipe.dims)[name]
            if (smaller := dims[name].nearest(max(size // 2, 1))) >= size:
                break
            recipe = recipe.with_dims({name: smaller})
    return legalised(problem, recipe, *keep)


def grown_to(problem: Problem, recipe: Recipe, max_work: int, sizes: Mapping[str, int]) -> Recipe:
    """Applies these sizes one after the other, and skips any that would make the input too large."""
    for name, size in sizes.items():
        larger = legalised(problem, recipe.with_dims({name: problem.dims[name].nearest(size)}), name)
        if larger.work <= max_work:
            recipe = larger
    return recipe


def usual_choices(problem: Problem) -> list[Choices]:
    """Returns the defaults first. Where the combinations are too many, each option is still among these."""
    singles = 1 + sum(len(options) - 1 for options in problem.choices.values())
    every, rest = problem.combinations, problem.combinations[singles:][::-1]
    return [*every[:singles], *rest[:: -(-len(rest) // max(_USUAL_FORMS - singles, 1)) or 1]]


def with_choices(problem: Problem, recipe: Recipe, choices: Choices) -> Recipe:
    return legalised(problem, replace(recipe, choices=choices))


def empty(problem: Problem, recipe: Recipe) -> list[Recipe]:
    """Returns an input for each dimension that may have a size of 0."""
    names = [name for name, dim in problem.dims.items() if dim.low == 0]
    return [legalised(problem, recipe.with_dims({name: 0}), name) for name in names]


def non_finite(problem: Problem, recipe: Recipe) -> list[Recipe]:
    """Returns inputs with each legal infinity or NaN: scattered, in whole slices and tiles, and everywhere.

    Each is in one tensor at a time, and then at the same places in all that may hold it.
    """
    holders: dict[str, list[str]] = {}
    for name, spec in problem.inputs.items():
        for value in map(repr, spec.non_finite):
            holders.setdefault(value, []).append(name)
    found = []
    for value, names in holders.items():
        everywhere = TensorFill("negative-extreme", non_finite=value)
        for name in names:
            spec = problem.inputs[name]
            tiles = dict.fromkeys(range(len(spec.axes)), 1) | tiled_axes(problem, spec)
            fills = [TensorFill(), TensorFill("sparse", period=15), everywhere]
            fills += [
                TensorFill("gaps", axis=a, period=n) for a, tile in tiles.items() for n in sorted({1, tile})
            ]
            found += [recipe.with_fills({name: replace(fill, non_finite=value)}) for fill in fills]
        for fill in (TensorFill(shared_draw=True, non_finite=value), everywhere):
            found.append(recipe.with_fills(dict.fromkeys(names, fill)))
    return list(dict.fromkeys(found))


def tiled_axes(problem: Problem, spec: Tensor) -> dict[int, int]:
    """Returns the tile size of each axis of a tensor that depends on a tiled dimension."""
    tiles = [max((problem.dims[name].tile or 0 for name in names_in(axis)), default=0) for axis in spec.axes]
    return {axis: tile for axis, tile in enumerate(tiles) if tile}


def strided_inputs(problem: Problem) -> list[str]:
    """Returns the names of the inputs that may have any strides."""
    return [name for name, spec in problem.inputs.items() if spec.axes and not spec.contiguous]
