"""The inputs that the search tries: a pool shared by all mutants, then variations on a mutant's best."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from dataclasses import replace

from mutkern.corpus.domain import Dim
from mutkern.corpus.layouts import HUGE_STRIDE, LAYOUTS
from mutkern.corpus.patterns import ALONG_AN_AXIS, PARAMETERS, PATTERNS
from mutkern.corpus.problem import Problem, ragged_dims
from mutkern.corpus.recipe import HISTORIES, POISONS, SCHEDULES, Recipe, TensorFill
from mutkern.corpus.sizes import names_in

_SMALL = 2.0**-6
_MANY_CALLS = 20
_WARP = 32
_CORNERS = (
    *(
        TensorFill(pattern)
        for pattern in ("uniform", "least", "positive", "negative", "extreme", "negative-extreme")
    ),
    *(TensorFill(scale=2.0**-bits) for bits in (6, 12, 20)),
)
# The pool visits each dimension's largest size. The climb stays within this many tiles, to stay cheap.
_CLIMB_TILES = 8


def ragged(problem: Problem) -> Recipe:
    return shrunk_to(problem, Recipe(tuple(ragged_dims(problem).items())), problem.max_work)


def aligned(problem: Problem) -> Recipe:
    dims = {name: dim.nearest(2 * dim.tile if dim.tile else 1) for name, dim in problem.dims.items()}
    return shrunk_to(problem, Recipe(tuple(dims.items())), problem.max_work)


def slimmed(problem: Problem, recipe: Recipe) -> Recipe:
    """With every dimension that has no tile, such as a batch, at its least."""
    return recipe.with_dims({name: dim.low for name, dim in problem.dims.items() if not dim.tile})


def shared_pool(problem: Problem) -> list[Recipe]:
    """The inputs likeliest to expose a fault come first, and the dearest last."""
    first = ragged(problem)
    slim = slimmed(problem, first)
    recipes = [
        first,
        *(first.with_fills({name: TensorFill(scale=_SMALL)}) for name in problem.inputs),
        aligned(problem),
    ]
    recipes += [replace(base, schedule=s) for base in (slim, aligned(problem)) for s in SCHEDULES[1:]]
    recipes += [replace(_many_blocks(problem), schedule=s) for s in ("forward", "reverse")]
    recipes += [replace(first, poison=poison) for poison in POISONS]
    strided = [name for name, spec in problem.inputs.items() if not spec.contiguous]
    recipes += [
        first.with_fills({name: TensorFill(layout=layout) for name in strided}) for layout in LAYOUTS[1:]
    ]
    recipes.append(slim.with_dims({name: dim.low for name, dim in problem.dims.items()}))
    for name, dim in problem.dims.items():
        recipes += [
            shrunk_to(problem, slim.with_dims({name: size}), problem.max_work, name) for size in _edges(dim)
        ]
    recipes += [slim.with_fills(fills) for fills in _value_patterns(problem)]
    recipes += _long_rows(problem, slim)
    return sorted(dict.fromkeys(recipes), key=lambda recipe: recipe.work > 2 * first.work)


def _long_rows(problem: Problem, base: Recipe) -> Iterator[Recipe]:
    """Several passes of a strided loop: every large value in one lane, or values that rise."""
    for name, spec in problem.inputs.items():
        if spec.axes and (dim := problem.dims.get(spec.axes[-1])) and dim.tile and dim.high > 4 * _WARP:
            size = dim.nearest(max(5 * _WARP, 3 * dim.tile))
            wide = shrunk_to(problem, base.with_dims({spec.axes[-1]: size}), problem.max_work)
            for pattern, period in (("comb", _WARP), ("ramp", 9), ("ramp", 24)):
                yield wide.with_fills({name: TensorFill(pattern, axis=len(spec.axes) - 1, period=period)})


def _many_blocks(problem: Problem) -> Recipe:
    """More than two tiles, or five of a dimension that has none, as far as that stays cheap."""
    dims = {name: dim.nearest(2 * dim.tile + 1 if dim.tile else 5) for name, dim in problem.dims.items()}
    return shrunk_to(
        problem, Recipe(tuple(dims.items())), min(2 * problem.max_work, max(4 * ragged(problem).work, 2**14))
    )


def long_inputs(problem: Problem, factor: int) -> list[Recipe]:
    """Each dimension in turn as long as `factor` times the limit on the work allows; the others short."""
    least = Recipe(tuple((name, dim.nearest(2)) for name, dim in problem.dims.items()))
    shapes = [
        shrunk_to(problem, least.with_dims({name: dim.high}), factor * problem.max_work, name)
        for name, dim in problem.dims.items()
        if dim.high > _CLIMB_TILES * (dim.tile or dim.low)
    ]
    # A sum of equal terms rounds the same way again and again, and so loses the most.
    equal = dict.fromkeys(problem.inputs, TensorFill("extreme", scale=0.7654321))
    return [*shapes, *(shape.with_fills(equal) for shape in shapes)]


def sequences(problem: Problem) -> list[Recipe]:
    """For a variant that may remember earlier calls."""
    histories = (*((history, 1) for history in HISTORIES), ("redrawn", _MANY_CALLS))
    return [replace(ragged(problem), history=history, earlier_calls=calls) for history, calls in histories]


def huge_stride_inputs(problem: Problem) -> list[Recipe]:
    """Each axis of each strided input in turn reaches past 2^31 elements."""
    # With three slices, the stride itself still fits in 32 bits.
    first = ragged(problem)
    first = first.with_dims({name: problem.dims[name].nearest(max(size, 3)) for name, size in first.dims})
    return [
        first.with_fills({name: TensorFill(axis=axis, layout=HUGE_STRIDE)})
        for name, spec in problem.inputs.items()
        for axis, size in enumerate(spec.sizes(dict(first.dims)))
        if size > 1 and not spec.contiguous
    ]


def _edges(dim: Dim) -> list[int]:
    around = (dim.tile - 1, dim.tile, dim.tile + 1, 3 * dim.tile + 1) if dim.tile else ()
    return [dim.nearest(size) for size in (dim.low, *around, dim.high)]


def _value_patterns(problem: Problem) -> Iterator[dict[str, TensorFill]]:
    for pattern in PATTERNS:
        if pattern not in ALONG_AN_AXIS:
            yield dict.fromkeys(problem.inputs, TensorFill(pattern))
    yield dict.fromkeys(problem.inputs, TensorFill(shared_draw=True))
    yield from (dict.fromkeys(problem.inputs, TensorFill(scale=2.0**-bits)) for bits in (10, 15, 22, 32))
    for name, spec in problem.inputs.items():
        tiles = {
            axis: max((problem.dims[dim].tile or 0 for dim in names_in(formula)), default=0)
            for axis, formula in enumerate(spec.axes)
        }
        tiled = {axis: tile for axis, tile in tiles.items() if tile} or {0: 2}
        yield {name: TensorFill("extreme")}
        yield {name: TensorFill("least")}
        yield {name: TensorFill(scale=2.0**-30)}
        yield {name: TensorFill("channels", axis=max(tiled))}
        yield {name: TensorFill("repeat", axis=min(tiled))}
        for axis, tile in tiled.items():
            yield {name: TensorFill("bands", axis=axis, period=tile // 2 + 3)}
            yield {name: TensorFill("cancelling", axis=axis)}
            yield {name: TensorFill("gaps", axis=axis, period=tile)}  # a first tile of nothing but padding


def vary(problem: Problem, recipe: Recipe, seed: str) -> Recipe:
    """A legal input near `recipe`, or now and then far from it. The same seed gives the same one."""
    chance = random.Random(seed)
    recipe = replace(recipe, seed=chance.randrange(2**16))
    resized = None
    if chance.random() < 0.25:  # some faults need several inputs at once to be at one end or another
        recipe = recipe.with_fills({name: chance.choice(_CORNERS) for name in problem.inputs})
    for _ in range(chance.choice((1, 1, 2, 3, 3 * len(problem.inputs)))):
        aspect = chance.random()
        if aspect < 0.3:
            resized = chance.choice(list(problem.dims))
            recipe = recipe.with_dims(
                {resized: _other_size(problem.dims[resized], dict(recipe.dims)[resized], chance)}
            )
        elif aspect < 0.4:
            recipe = replace(recipe, schedule=chance.choice(SCHEDULES), poison=chance.choice(list(POISONS)))
        else:
            name = chance.choice(list(problem.inputs))
            recipe = recipe.with_fills({name: _other_fill(problem, name, recipe, chance)})
    most = {name: dim.nearest(_CLIMB_TILES * (dim.tile or dim.low)) for name, dim in problem.dims.items()}
    recipe = recipe.with_dims({name: min(size, most[name]) for name, size in recipe.dims})
    return shrunk_to(problem, recipe, min(problem.max_work, max(ragged(problem).work // 2, 2**16)), resized)


def _other_size(dim: Dim, size: int, chance: random.Random) -> int:
    tile = dim.tile or 1
    edge = tile * chance.randint(1, 4) + chance.choice((-1, 0, 1))
    return dim.nearest(chance.choice((edge, edge, 2 * size, size // 2, chance.randint(1, 4 * tile), dim.low)))


def _other_fill(problem: Problem, name: str, recipe: Recipe, chance: random.Random) -> TensorFill:
    spec, fill, aspect = problem.inputs[name], recipe.fill(name), chance.random()
    sizes = spec.sizes(dict(recipe.dims)) or (1,)
    if aspect < 0.3:
        scale = chance.choice(
            (1.0, fill.scale * 2, fill.scale * 0.75, 2.0 ** -chance.randint(1, chance.choice((6, 12, 24))))
        )
        return replace(fill, scale=min(scale, 1.0))
    if aspect < 0.4 and not spec.contiguous:
        return replace(fill, layout=chance.choice(LAYOUTS))
    if aspect < 0.45:
        return replace(fill, shared_draw=not fill.shared_draw)
    (axis,) = chance.choices(range(len(sizes)), weights=sizes)
    pattern = (
        fill.pattern if aspect < 0.6 and fill.pattern in ALONG_AN_AXIS else chance.choice(list(PATTERNS))
    )
    if not PARAMETERS[pattern]:
        return replace(fill, pattern=pattern, axis=0, period=1, phase=0)
    period, phase = chance.randint(1, max(1, sizes[axis] * 2 // 3)), chance.randrange(sizes[axis])
    return replace(fill, pattern=pattern, axis=axis, period=period, phase=phase)


def shrunk_to(problem: Problem, recipe: Recipe, most_work: int, *keep: str | None) -> Recipe:
    """Halves dimensions until the input is small enough: untiled ones first, and those to `keep` last."""
    dims: Mapping[str, Dim] = problem.dims
    for name in sorted(dims, key=lambda name: (name in keep, dims[name].tile is not None)):
        while recipe.work > most_work:
            size = dict(recipe.dims)[name]
            if (smaller := dims[name].nearest(size // 2)) == size:
                break
            recipe = recipe.with_dims({name: smaller})
    return recipe
