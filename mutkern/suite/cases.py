"""The candidate inputs of a suite. Each is a recipe, which the checker draws with torch's generator."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from mutkern.corpus import edges
from mutkern.corpus.edges import grown_to, moderate_work, ragged, resized, shrunk_to, wide
from mutkern.corpus.problem import Problem
from mutkern.corpus.recipe import Recipe, TensorFill
from mutkern.corpus.relations import legalised
from mutkern.corpus.sizes import names_in
from mutkern.suite.extremes import MIXED, reach

SCATTERED = "scattered"  # a layout that only suites have: reversed, stepped and padded at once
_MAX_CHANGES_OF_A_KIND, _MAX_COMBINED = 3, 4


def from_domain(problem: Problem) -> list[Recipe]:
    """Returns candidates that depend on no fault. Each combines several edge cases."""
    usual = wide(problem)
    cases = [_with_values(problem, _laid_out(problem, usual, SCATTERED), v) for v in _values(problem)]
    mixed = _mixed(problem, usual)
    cases += [usual, mixed, _laid_out(problem, replace(mixed, seed=2), "reversed")]
    for number, shape in enumerate(_shapes(problem)):
        first, second = (SCATTERED, "contiguous") if number % 2 else ("padded", SCATTERED)
        cases += [_laid_out(problem, shape, first), _laid_out(problem, _mixed(problem, shape), second)]
    cases += [_laid_out(problem, _mixed(problem, usual, name), SCATTERED) for name in problem.inputs]
    cases += [*edges.empty(problem, usual), *edges.non_finite(problem, _laid_out(problem, usual, SCATTERED))]
    for choices in edges.usual_choices(problem)[1:]:
        cases += [replace(case, choices=choices) for case in (cases[0], _laid_out(problem, mixed, SCATTERED))]
    return _legal(problem, cases)


def _legal(problem: Problem, cases: Iterable[Recipe]) -> list[Recipe]:
    moved = dict.fromkeys(legalised(problem, case) for case in cases)
    return [case for case in moved if problem.form(case.choices).allows(dict(case.dims))]


def from_witness(problem: Problem, witness: Recipe) -> list[Recipe]:
    """Returns the witness as a candidate, and larger versions of it that may detect other faults too."""
    plain = {n: replace(f, layout="padded") for n, f in witness.fills if f.layout == "broadcast"}
    case = replace(witness.compact.last_call, schedule="ordinary", seed=0).with_fills(plain)
    usual = dict(ragged(problem).dims)
    # Keep the witness's sizes where they are special, and use sizes above one elsewhere.
    unusual = {name: size for name, size in case.dims if size != usual[name]}
    special = {n: size for n, size in unusual.items() if problem.dims[n].tile or size > usual[n]}
    limit = max(moderate_work(problem), case.work)
    grown = shrunk_to(problem, case.with_dims(usual | special), limit, *special)
    widened = replace(case, dims=wide(problem).dims)
    if all(fill.layout == "contiguous" for _, fill in case.fills):
        widened = _laid_out(problem, widened, SCATTERED)
    return _legal(problem, [case, grown, widened])


def improvements(problem: Problem, chosen: Sequence[Recipe]) -> list[Recipe]:
    """Returns changed versions of the inputs that have been chosen so far.

    These are the changes that reach the most new extremes, and the shape of one input with the values of
    another, which might replace both.
    """
    cases, shapes = list[Recipe](), _shapes(problem)
    for case in chosen:
        others, limit = [other for other in chosen if other != case], max(case.work, moderate_work(problem))
        sized = [replace(case, dims=shape.dims) for shape in shapes]
        sized += [case.with_dims({n: size}) for shape in shapes for n, size in shape.dims]
        for group in (
            [
                c
                for c in sized
                if c.work <= limit or replace(c, fills=(), seed=0, choices=shapes[0].choices) in shapes
            ],
            [_laid_out(problem, case, layout) for layout in ("contiguous", SCATTERED)],
            [_with_values(problem, case, values) for values in _values(problem)],
        ):
            gains = {c: reach(problem, [*others, c]) - reach(problem, chosen) for c in _legal(problem, group)}
            best = sorted((c for c in gains if gains[c] > 1e-9), key=lambda c: -gains[c])
            cases += best[:_MAX_CHANGES_OF_A_KIND]
    pairs = itertools.permutations(chosen[:_MAX_COMBINED], 2)
    return cases + _legal(problem, (_with_values(problem, a, b) for a, b in pairs))


def mixing(problem: Problem, name: str, shape: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
    """Returns the axes along which a mixed tensor changes its kind of values, and after how many slices.

    Where possible, the kind stays the same along tiled axes.
    """
    spec = problem.inputs[name]
    untiled = [i for i in range(len(spec.axes)) if i not in edges.tiled_axes(problem, spec)]
    if free := tuple(i for i in untiled if shape[i] > 1 and names_in(spec.axes[i])):
        return free, 1
    axis = next((i for i, size in enumerate(shape) if size > 1), 0)
    return (axis,), max(1, shape[axis] // edges.KINDS_IN_A_MIX)


def _shapes(problem: Problem) -> list[Recipe]:
    usual, limit = wide(problem), moderate_work(problem)
    short = (edges.UNDER_HALF_A_TILE, edges.SMALLEST_IF_TILED, edges.SMALLEST)
    found = [usual, ragged(problem), edges.aligned(problem), *(resized(problem, usual, s) for s in short)]
    found = [shrunk_to(problem, shape, limit) for shape in found]
    for name in problem.dims:
        long = resized(problem, ragged(problem), edges.OVER_A_BLOCK, name)
        found.append(shrunk_to(problem, long, limit, name))
    for name in problem.dims:
        found += _very_long(problem, name) + _single_step(problem, name)
    return list(dict.fromkeys(found))


def _very_long(problem: Problem, name: str) -> list[Recipe]:
    """Returns shapes with more tiles along one dimension than a GPU runs at once, and the others short."""
    dim, usual = problem.dims[name], ragged(problem)
    tile = dim.tile or 1
    ragged_end = dim.high - 3 if dim.high > 8 * tile > 8 else dim.high
    end = {name: dim.nearest(min(ragged_end, (edges.RESIDENT_BLOCKS + 1) * tile + 3))}
    others, slim = {n: size for n, size in usual.dims if n != name}, edges.slimmed(problem, usual)
    bases = [resized(problem, slim, size).with_dims(end) for size in (edges.OVER_HALF_A_TILE, edges.SMALLEST)]
    shapes = (grown_to(problem, base, moderate_work(problem), others) for base in bases)
    return [shape for shape in shapes if shape.work <= min(4 * problem.max_work, 2**22)][: 1 + bool(dim.tile)]


def _single_step(problem: Problem, name: str) -> list[Recipe]:
    """Returns a shape with a tiled dimension at 1 and the others large, as in decoding one token."""
    if not problem.dims[name].tile or problem.dims[name].low > 1:
        return []
    tiled_first = sorted(problem.dims.items(), key=lambda item: not item[1].tile)
    large = [n for n, dim in tiled_first if n != name and (dim.tile or dim.high > 8)]
    ends = dict.fromkeys(large, edges.RESIDENT_BLOCKS + 3)
    return [grown_to(problem, ragged(problem).with_dims({name: 1}), problem.max_work, ends)]


def _values(problem: Problem) -> list[Recipe]:
    """Returns recipes without sizes, which serve only as sources of values."""
    tensors = [name for name, spec in problem.inputs.items() if spec.axes]
    fills = [*map(edges.scaled_down, (0, 5, 12, 22)), TensorFill(MIXED)]
    return [Recipe(()).with_fills(dict.fromkeys(tensors, fill)) for fill in fills]


def _with_values(problem: Problem, case: Recipe, source: Recipe) -> Recipe:
    """Returns the sizes, choices and layouts of `case` with the values of `source`."""
    fills = {name: replace(source.fill(name), layout=case.fill(name).layout) for name in problem.inputs}
    return replace(source, dims=case.dims, choices=case.choices).with_fills(fills)


def _mixed(problem: Problem, shape: Recipe, *names: str) -> Recipe:
    """Gives the named tensors, or all of them, many kinds of values."""
    return shape.with_fills({n: TensorFill(MIXED) for n in names or problem.inputs if problem.inputs[n].axes})


def _laid_out(problem: Problem, recipe: Recipe, layout: str) -> Recipe:
    names = edges.strided_inputs(problem)
    return recipe.with_fills({name: replace(recipe.fill(name), layout=layout) for name in names})
