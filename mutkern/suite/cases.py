"""The inputs that a suite may choose from. Each is a recipe, which the emitted code draws in its own way."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from mutkern.corpus.problem import Problem
from mutkern.corpus.recipe import Recipe, TensorFill
from mutkern.corpus.sizes import names_in
from mutkern.suite.extremes import MIXED, reach
from mutkern.suite.shapes import KINDS_IN_A_MIX, most_work, shapes, wide
from mutkern.witness.candidates import ragged, shrunk_to

SCATTERED = "scattered"  # reversed, stepped and padded at once
_MOST_OF_A_KIND, _MOST_BLENDED = 3, 4


def from_domain(problem: Problem) -> list[Recipe]:
    """Each has several extremes at once. None depends on any fault."""
    usual, values = wide(problem), _values(problem)
    cases = [_with_values(problem, _laid_out(problem, usual, SCATTERED), source) for source in values]
    cases += [
        usual,
        _mixed(problem, usual),
        _laid_out(problem, replace(_mixed(problem, usual), seed=2), "reversed"),
    ]
    for number, shape in enumerate(shapes(problem)):
        first, second = (SCATTERED, "contiguous") if number % 2 else ("padded", SCATTERED)
        cases += [_laid_out(problem, shape, first), _laid_out(problem, _mixed(problem, shape), second)]
    for name in problem.inputs:
        cases.append(_laid_out(problem, usual.with_fills(_mixed_fills(problem, [name])), SCATTERED))
    return list(dict.fromkeys(cases))


def from_witness(problem: Problem, witness: Recipe) -> list[Recipe]:
    """The witness, and inputs that join what it has to what most other faults need."""
    plain = {n: replace(f, layout="padded") for n, f in witness.fills if f.layout == "broadcast"}
    own = replace(witness.compact.last_call, schedule="ordinary", seed=0).with_fills(plain)
    usual = dict(ragged(problem).dims)
    # The witness's sizes where they are special, and sizes above one elsewhere.
    special = {
        n: size for n, size in own.dims if size != usual[n] and (problem.dims[n].tile or size > usual[n])
    }
    grown = shrunk_to(problem, own.with_dims(usual | special), max(most_work(problem), own.work), *special)
    cases = [own, grown, replace(own, dims=wide(problem).dims)]
    if all(fill.layout == "contiguous" for _, fill in own.fills):
        cases[2] = _laid_out(problem, cases[2], SCATTERED)
    return list(dict.fromkeys(cases))


def improvements(problem: Problem, chosen: Sequence[Recipe]) -> list[Recipe]:
    """Changes to inputs that have proved useful: those that would reach the most new extremes, and blends
    of two that might do the work of both."""
    cases, all_shapes = list[Recipe](), shapes(problem)
    for case in chosen:
        others = [other for other in chosen if other != case]
        changes = [replace(case, dims=shape.dims) for shape in all_shapes]
        changes += [case.with_dims({n: size}) for shape in all_shapes for n, size in shape.dims]
        changes = [
            c
            for c in changes
            if c.work <= max(case.work, most_work(problem)) or replace(c, fills=(), seed=0) in all_shapes
        ]
        groups = [changes, [_laid_out(problem, case, layout) for layout in ("contiguous", SCATTERED)]]
        groups.append([_with_values(problem, case, values) for values in _values(problem)])
        for group in groups:
            gains = {c: reach(problem, [*others, c]) - reach(problem, chosen) for c in group}
            cases += sorted((c for c in gains if gains[c] > 1e-9), key=lambda c: -gains[c])[:_MOST_OF_A_KIND]
    return cases + [_with_values(problem, a, b) for a, b in itertools.permutations(chosen[:_MOST_BLENDED], 2)]


def _values(problem: Problem) -> list[Recipe]:
    tensors = [name for name, spec in problem.inputs.items() if spec.axes]
    scaled = [
        Recipe(()).with_fills(dict.fromkeys(tensors, TensorFill(scale=2.0**-bits))) for bits in (0, 5, 12, 22)
    ]
    return [*scaled, _mixed(problem, Recipe(()))]


def _with_values(problem: Problem, case: Recipe, source: Recipe) -> Recipe:
    """The sizes and layouts of one with the values of the other."""
    fills = {name: replace(source.fill(name), layout=case.fill(name).layout) for name in problem.inputs}
    return replace(source, dims=case.dims).with_fills(fills)


def _mixed(problem: Problem, shape: Recipe) -> Recipe:
    return shape.with_fills(_mixed_fills(problem, list(problem.inputs)))


def _mixed_fills(problem: Problem, names: list[str]) -> dict[str, TensorFill]:
    return {name: TensorFill(MIXED) for name in names if problem.inputs[name].axes}


def mixing(problem: Problem, name: str, shape: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
    """The axes along which a mixed tensor's kind changes, and how often. Tiled ones keep it if they can."""
    axes = problem.inputs[name].axes
    untiled = [i for i, axis in enumerate(axes) if not any(problem.dims[n].tile for n in names_in(axis))]
    if free := tuple(i for i in untiled if shape[i] > 1 and names_in(axes[i])):
        return free, 1
    axis = next((i for i, size in enumerate(shape) if size > 1), 0)
    return (axis,), max(1, shape[axis] // KINDS_IN_A_MIX)


def _laid_out(problem: Problem, recipe: Recipe, layout: str) -> Recipe:
    free = [name for name, spec in problem.inputs.items() if spec.axes and not spec.contiguous]
    return recipe.with_fills({name: replace(recipe.fill(name), layout=layout) for name in free})
