"""Legal inputs at the edges of a problem's domain, chosen from its declaration alone."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch

from mutkern.corpus.layouts import LAYOUTS
from mutkern.corpus.problem import Problem
from mutkern.corpus.recipe import POISONS, Recipe, TensorFill
from mutkern.corpus.sizes import names_in
from mutkern.suite.shapes import wide
from mutkern.testing.accuracy import answers
from mutkern.witness.candidates import aligned, ragged, shrunk_to, slimmed
from mutkern.witness.reference import widened

# Stored witnesses have small seeds. A checker that met the very same values would be scored on its answers.
_FIRST_SEED, _SEEDS_APART = 2**20, 2**10
_PATTERNS = ("positive", "negative", "extreme", "negative-extreme", "least", "magnitudes", "offset")


def hard_inputs(problem: Problem, *, seed: int = 0) -> Iterator[list[torch.Tensor]]:
    """A few dozen legal inputs on the CPU: odd and extreme in their shapes, strides and values.

    The first is an ordinary one, of a ragged shape. Those on which the reference has no answer are left out.
    """
    first = _FIRST_SEED + seed % 2**32 * _SEEDS_APART
    recipes = itertools.chain(_shapes(problem), _layouts(problem), _values(problem), _tile_edges(problem))
    gaps = itertools.cycle(POISONS.values())
    for number, recipe in enumerate(dict.fromkeys(recipes), first):
        inputs = replace(recipe, seed=number).build(problem, gaps=next(gaps))
        if answers(problem, widened(inputs)) is not None:
            yield inputs


def _shapes(problem: Problem) -> Iterator[Recipe]:
    usual, dims = ragged(problem), problem.dims
    mild = dict.fromkeys(problem.inputs, TensorFill(scale=2.0**-5))
    yield usual
    yield wide(problem).with_fills(mild)
    slim = slimmed(problem, usual)
    yield slimmed(problem, aligned(problem))
    yield slim.with_dims({name: dim.low for name, dim in dims.items()})
    yield usual.with_dims({name: dim.nearest(dim.tile // 2 - 1) for name, dim in dims.items() if dim.tile})
    for name, dim in dims.items():
        yield slim.with_dims({name: dim.low})
        short = {other: d.nearest(d.tile // 2 + 1) for other, d in dims.items() if d.tile}
        long = slim.with_dims(short | {name: dim.nearest(max(9 * dim.tile + 1, 259) if dim.tile else 35)})
        yield shrunk_to(problem, long, min(problem.max_work, max(usual.work, 2**16)), name).with_fills(mild)


def _layouts(problem: Problem) -> Iterator[Recipe]:
    """Each input takes the layouts in its own order, so that one tensor's strides do not fit another."""
    short = {name: dim.nearest(dim.tile // 2 + 3) for name, dim in problem.dims.items() if dim.tile}
    base = ragged(problem).with_dims(short)
    free = [name for name, spec in problem.inputs.items() if spec.axes and not spec.contiguous]
    layouts = [layout for layout in LAYOUTS if layout not in ("contiguous", "broadcast")]
    for turn in range(len(layouts)):
        yield base.with_fills(
            {n: TensorFill(layout=layouts[(turn + i) % len(layouts)]) for i, n in enumerate(free)}
        )


def _values(problem: Problem) -> Iterator[Recipe]:
    slim = slimmed(problem, ragged(problem))
    fills = [TensorFill(pattern) for pattern in _PATTERNS] + [
        TensorFill(scale=2.0**-bits) for bits in (10, 15, 22)
    ]
    for fill in (*fills, TensorFill(shared_draw=True)):
        yield slim.with_fills(dict.fromkeys(problem.inputs, fill))
    for name, spec in problem.inputs.items():
        yield slim.with_fills({name: TensorFill("extreme")})
        yield slim.with_fills({name: TensorFill(scale=2.0**-12)})
        for axis, formula in enumerate(spec.axes):
            if tile := max((problem.dims[dim].tile or 0 for dim in names_in(formula)), default=0):
                yield slim.with_fills({name: TensorFill("bands", axis=axis, period=tile // 2 + 1)})
                break


def _tile_edges(problem: Problem) -> Iterator[Recipe]:
    """A last tile that holds one element, and one that lacks only one."""
    slim = slimmed(problem, ragged(problem))
    for step in (1, -1):
        yield slim.with_dims({n: dim.nearest(dim.tile + step) for n, dim in problem.dims.items() if dim.tile})
