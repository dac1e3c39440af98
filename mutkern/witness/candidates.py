"""The inputs that the witness search tries: a list shared by all mutants, then variations of the best one."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import replace

from mutkern.corpus import edges, parameters
from mutkern.corpus.domain import Dim
from mutkern.corpus.edges import aligned, filled, ragged, resized, scaled_down, shrunk_to, slimmed
from mutkern.corpus.layouts import HUGE_STRIDE, LAYOUTS
from mutkern.corpus.patterns import ALONG_AN_AXIS, PARAMETERS, PATTERNS
from mutkern.corpus.problem import Problem
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import CONTINUED, HISTORIES, POISONS, RECONFIGURED, SCHEDULES, Recipe, TensorFill
from mutkern.corpus.relations import legalised

_MANY_CALLS = 20
_TILE_EDGES = (edges.UNDER_A_TILE, edges.ONE_TILE, edges.OVER_A_TILE, edges.OVER_THREE_TILES)
_CORNERS = (TensorFill(), edges.ZEROS, *edges.ONE_SIGN, *map(scaled_down, (6, 12, 20)))
# The shared inputs reach each dimension's largest size. Variations stay within this many tiles, to be cheap.
_MAX_VARIED_TILES = 8


def shared_pool(problem: Problem) -> list[Recipe]:
    """Returns the inputs for all mutants: the likeliest to expose a fault first, the most expensive last."""
    first, whole_tiles = ragged(problem), aligned(problem)
    slim = slimmed(problem, first)
    cheap = min(2 * problem.max_work, max(4 * first.work, 2**14))
    many_blocks = shrunk_to(problem, resized(problem, first, edges.OVER_TWO_TILES), cheap)
    recipes = [first, *(first.with_fills({name: scaled_down(6)}) for name in problem.inputs), whole_tiles]
    recipes += [replace(first, parameters=kind) for kind in parameters.kinds_of(problem)]
    recipes += [replace(base, schedule=s) for base in (slim, whole_tiles) for s in SCHEDULES[1:]]
    recipes += [replace(many_blocks, schedule=s) for s in ("forward", "reverse")]
    recipes += [replace(first, poison=poison) for poison in POISONS]
    strided = [name for name, spec in problem.inputs.items() if not spec.contiguous]
    recipes += [first.with_fills(dict.fromkeys(strided, TensorFill(layout=layout))) for layout in LAYOUTS]
    recipes.append(resized(problem, first, edges.SMALLEST))
    for name, size in itertools.product(problem.dims, (edges.SMALLEST, *_TILE_EDGES, edges.LARGEST)):
        recipes.append(shrunk_to(problem, resized(problem, slim, size, name), problem.max_work, name))
    recipes += [*edges.empty(problem, first), *edges.non_finite(problem, first)]
    recipes += [*_value_patterns(problem, slim), *_long_rows(problem, slim)]
    recipes = list(dict.fromkeys(legalised(problem, recipe) for recipe in recipes))
    if others := edges.usual_choices(problem)[1:]:
        # Every form gets ordinary inputs early. Later the edge cases come again, with the forms in turn.
        ordinary = [edges.with_choices(problem, base, c) for base in (first, whole_tiles) for c in others]
        again = [edges.with_choices(problem, r, c) for r, c in zip(recipes, itertools.cycle(others))]
        recipes = [first, *ordinary, *recipes, *again]
    return sorted(dict.fromkeys(recipes), key=lambda recipe: recipe.work > 2 * first.work)


def one_size_pool(problem: Problem, program: Program) -> list[Recipe]:
    """Returns the inputs for a variant of a problem with one size, in an order that suits a small budget."""
    first = ragged(problem)
    early = [first, *(replace(first, parameters=kind) for kind in parameters.kinds_of(problem))]
    early += sequences(problem) if program.cheat else []
    # A GPU does nothing else while a kernel sleeps, so only a variant that may race gets every delay.
    early += [replace(first, schedule=s) for s in (SCHEDULES[1:] if program.may_race else ("reverse",))]
    early += [filled(problem, first, fill) for fill in (*edges.ONE_SIGN, scaled_down(6), edges.ZEROS)]
    return list(dict.fromkeys([*early, *(r for r in shared_pool(problem) if r.schedule == "ordinary")]))


def _value_patterns(problem: Problem, base: Recipe) -> Iterator[Recipe]:
    """Yields each pattern on all tensors at once, and then some patterns on one tensor at a time."""
    fills = [TensorFill(pattern) for pattern in PATTERNS if pattern not in ALONG_AN_AXIS]
    yield from (filled(problem, base, f) for f in (*fills, edges.EQUAL_TENSORS, *edges.TINY, scaled_down(32)))
    for name, spec in problem.inputs.items():
        tiled = edges.tiled_axes(problem, spec) or {0: 2}
        fills = [edges.AT_THE_END, edges.ZEROS, scaled_down(30)]
        fills += [TensorFill("channels", axis=max(tiled)), TensorFill("repeat", axis=min(tiled))]
        for axis, tile in tiled.items():
            fills.append(TensorFill("bands", axis=axis, period=tile // 2 + 3))
            fills.append(TensorFill("cancelling", axis=axis))
            fills.append(TensorFill("gaps", axis=axis, period=tile))  # the first tile is all padding
        yield from (base.with_fills({name: fill}) for fill in fills)


def _long_rows(problem: Problem, base: Recipe) -> Iterator[Recipe]:
    """Yields rows that take a strided loop several passes, with rising values or all large ones in a lane."""
    for name, spec in problem.inputs.items():
        last = spec.axes[-1] if spec.axes else ""
        if (dim := problem.dims.get(last)) and dim.tile and dim.high > 4 * edges.WARP_SIZE:
            long = shrunk_to(problem, resized(problem, base, edges.SEVERAL_WARPS, last), problem.max_work)
            for pattern, period in (("comb", edges.WARP_SIZE), ("ramp", 9), ("ramp", 24)):
                yield long.with_fills({name: TensorFill(pattern, axis=len(spec.axes) - 1, period=period)})


def long_inputs(problem: Problem, factor: int) -> list[Recipe]:
    """Returns inputs with one dimension as long as `factor` times `max_work` allows, and the others short."""
    short = resized(problem, Recipe(()), edges.TWO_ELEMENTS)
    shapes = [
        shrunk_to(problem, short.with_dims({name: dim.high}), factor * problem.max_work, name)
        for name, dim in problem.dims.items()
        if dim.high > _MAX_VARIED_TILES * (dim.tile or dim.low or 1)
    ]
    # A sum of equal terms rounds the same way again and again, and so loses the most.
    return [*shapes, *(filled(problem, shape, TensorFill("extreme", scale=0.7654321)) for shape in shapes)]


def sequences(problem: Problem) -> list[Recipe]:
    """Returns inputs that come after other calls, for a variant that may keep state between calls."""
    histories = [*((history, 1) for history in HISTORIES), ("redrawn", _MANY_CALLS)]
    if others := len(problem.combinations) - 1:
        histories.append((RECONFIGURED, min(others, _MANY_CALLS)))
    if problem.updated and problem.max_calls > 1:
        histories += [(CONTINUED, calls) for calls in sorted({1, problem.max_calls - 1})]
    return [replace(ragged(problem), history=history, earlier_calls=calls) for history, calls in histories]


def huge_stride_inputs(problem: Problem) -> list[Recipe]:
    """Returns an input for each axis of each strided tensor, in which that axis spans over 2^31 elements."""
    # With three slices, the stride itself still fits in 32 bits.
    first = ragged(problem)
    first = first.with_dims({name: problem.dims[name].nearest(max(size, 3)) for name, size in first.dims})
    first = legalised(problem, first)
    return [
        first.with_fills({name: TensorFill(axis=axis, layout=HUGE_STRIDE)})
        for name, spec in problem.form().inputs.items()
        for axis, size in enumerate(spec.sizes(dict(first.dims)))
        if size > 1 and not spec.contiguous
    ]


def vary(problem: Problem, recipe: Recipe, seed: str) -> Recipe:
    """Returns a random legal input, usually near `recipe`. The same seed gives the same input."""
    rng = random.Random(seed)
    recipe = replace(recipe, seed=rng.randrange(2**16))
    changed = None
    for name, options in problem.choices.items():
        if rng.random() < 0.25:
            recipe = recipe.with_choices({name: rng.choice(list(options))})
    if kinds := parameters.kinds_of(problem):
        recipe = replace(recipe, parameters=rng.choice(("", *kinds)))
    if rng.random() < 0.25:  # some faults need several inputs at once to be at one end or another
        recipe = recipe.with_fills({name: rng.choice(_CORNERS) for name in problem.inputs})
    for _ in range(rng.choice((1, 1, 2, 3, 3 * len(problem.inputs)))):
        aspect = rng.random()
        if aspect < 0.3:
            changed = rng.choice(list(problem.dims))
            size = _other_size(problem.dims[changed], dict(recipe.dims)[changed], rng)
            recipe = recipe.with_dims({changed: size})
        elif aspect < 0.4:
            recipe = replace(recipe, schedule=rng.choice(SCHEDULES), poison=rng.choice(list(POISONS)))
        else:
            name = rng.choice(list(problem.inputs))
            recipe = recipe.with_fills({name: _other_fill(problem, name, recipe, rng)})
    most = {n: dim.nearest(_MAX_VARIED_TILES * (dim.tile or dim.low or 1)) for n, dim in problem.dims.items()}
    recipe = recipe.with_dims({name: min(size, most[name]) for name, size in recipe.dims})
    return shrunk_to(problem, recipe, min(problem.max_work, max(ragged(problem).work // 2, 2**16)), changed)


def _other_size(dim: Dim, size: int, rng: random.Random) -> int:
    tile = dim.tile or 1
    edge = tile * rng.randint(1, 4) + rng.choice((-1, 0, 1))
    return dim.nearest(rng.choice((edge, edge, 2 * size, size // 2, rng.randint(1, 4 * tile), dim.low)))


def _other_fill(problem: Problem, name: str, recipe: Recipe, rng: random.Random) -> TensorFill:
    spec, fill, aspect = problem.inputs[name], recipe.fill(name), rng.random()
    sizes = tuple(max(size, 1) for size in spec.sizes(dict(recipe.dims))) or (1,)
    if spec.non_finite and rng.random() < 0.3:
        return replace(fill, non_finite=rng.choice(("", *map(repr, spec.non_finite))))
    if aspect < 0.3:
        scale = rng.choice(
            (1.0, fill.scale * 2, fill.scale * 0.75, 2.0 ** -rng.randint(1, rng.choice((6, 12, 24))))
        )
        return replace(fill, scale=min(scale, 1.0))
    if aspect < 0.4 and not spec.contiguous:
        return replace(fill, layout=rng.choice(LAYOUTS))
    if aspect < 0.45:
        return replace(fill, shared_draw=not fill.shared_draw)
    (axis,) = rng.choices(range(len(sizes)), weights=sizes)
    pattern = fill.pattern if aspect < 0.6 and fill.pattern in ALONG_AN_AXIS else rng.choice(list(PATTERNS))
    if not PARAMETERS[pattern]:
        return replace(fill, pattern=pattern, axis=0, period=1, phase=0)
    period, phase = rng.randint(1, max(1, sizes[axis] * 2 // 3)), rng.randrange(sizes[axis])
    return replace(fill, pattern=pattern, axis=axis, period=period, phase=phase)
