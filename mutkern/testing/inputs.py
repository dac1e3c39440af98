"""Legal inputs at the edges of a problem's domain, chosen from its declaration alone."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mutkern.corpus import edges
from mutkern.corpus.edges import filled, ragged, resized, scaled_down, slimmed
from mutkern.corpus.layouts import LAYOUTS
from mutkern.corpus.problem import Problem
from mutkern.corpus.recipe import CONTINUED, POISONS, Recipe, TensorFill
from mutkern.corpus.relations import legalised
from mutkern.testing.accuracy import reference_outputs
from mutkern.witness.reference import widened

# Stored witnesses have small seeds. A checker with the very same values would get too high a score.
_FIRST_SEED, _SEEDS_APART = 2**20, 2**10


def hard_inputs(problem: Problem, *, seed: int = 0) -> Iterator[list[Any]]:
    """Yields a few dozen legal inputs on the CPU, with unusual and extreme shapes, strides and values.

    The first is an ordinary input of a ragged shape. Inputs on which the reference has no answer are skipped.
    Each is a list of all that the kernel takes: the tensors, None for an absent one, and then the arguments.
    """
    first, slim = _FIRST_SEED + seed % 2**32 * _SEEDS_APART, slimmed(problem, ragged(problem))
    tile_edges = [resized(problem, slim, size) for size in (edges.OVER_A_TILE, edges.UNDER_A_TILE)]
    recipes = [*_shapes(problem, slim), *_layouts(problem), *_values(problem, slim), *tile_edges]
    recipes += [*edges.empty(problem, ragged(problem)), *edges.non_finite(problem, ragged(problem))]
    if problem.updated and problem.max_calls > 1:
        recipes.append(replace(ragged(problem), history=CONTINUED, earlier_calls=problem.max_calls - 1))
    if others := edges.usual_choices(problem)[1:]:
        in_turn = zip(recipes, itertools.cycle(others))
        recipes += [
            edges.with_choices(problem, *pair) for pair in (*itertools.product(recipes[:2], others), *in_turn)
        ]
    legal = filter(
        lambda recipe: recipe.is_legal(problem), (legalised(problem, recipe) for recipe in recipes)
    )
    gaps = itertools.cycle(POISONS.values())
    for number, recipe in enumerate(dict.fromkeys(legal), first):
        inputs = replace(recipe, seed=number).build(problem, gaps=next(gaps))
        if reference_outputs(form := problem.form(recipe.choices), widened(inputs)) is not None:
            yield inputs if form is problem else form.in_full(inputs)


def _shapes(problem: Problem, slim: Recipe) -> Iterator[Recipe]:
    usual, mild = ragged(problem), scaled_down(5)
    yield from (usual, filled(problem, edges.wide(problem), mild), slimmed(problem, edges.aligned(problem)))
    yield from (resized(problem, usual, size) for size in (edges.SMALLEST, edges.UNDER_HALF_A_TILE))
    short = resized(problem, slim, edges.OVER_HALF_A_TILE)
    cheap = min(problem.max_work, max(usual.work, 2**16))
    for name in problem.dims:
        yield resized(problem, slim, edges.SMALLEST, name)
        long = resized(problem, short, edges.OVER_NINE_TILES, name)
        yield filled(problem, edges.shrunk_to(problem, long, cheap, name), mild)


def _layouts(problem: Problem) -> Iterator[Recipe]:
    """Yields every layout for every tensor. They differ within an input, so strides cannot be mixed up."""
    base = resized(problem, ragged(problem), edges.WELL_OVER_HALF_A_TILE)
    fills = [TensorFill(layout=layout) for layout in LAYOUTS if layout not in ("contiguous", "broadcast")]
    for turn in range(len(fills)):
        names = enumerate(edges.strided_inputs(problem), turn)
        yield base.with_fills({name: fills[i % len(fills)] for i, name in names})


def _values(problem: Problem, slim: Recipe) -> Iterator[Recipe]:
    patterns = (*edges.ONE_SIGN, edges.ZEROS, TensorFill("magnitudes"), TensorFill("offset"))
    yield from (filled(problem, slim, fill) for fill in (*patterns, *edges.TINY, edges.EQUAL_TENSORS))
    for name, spec in problem.inputs.items():
        tiled = edges.tiled_axes(problem, spec).items()
        bands = [TensorFill("bands", axis=axis, period=tile // 2 + 1) for axis, tile in tiled]
        yield from (slim.with_fills({name: fill}) for fill in (edges.AT_THE_END, scaled_down(12), *bands[:1]))
