"""The neighbours of an input: similar inputs on which the noise is measured too.

A correct kernel's error on one input is partly luck. A band of values may line up with its tiles, its last
tile may be nearly empty, or the multiples of a constant may be exact. The search favours inputs on which
the originals were lucky, so noise that is measured on that input alone would be too low.
"""

import itertools
from dataclasses import replace

from mutkern.corpus.domain import Dim
from mutkern.corpus.patterns import ALONG_AN_AXIS
from mutkern.corpus.problem import Problem
from mutkern.corpus.recipe import SEED_STEP, Recipe, TensorFill

# For each redrawn input in turn: whether it is dithered, and by how many eighths of a tile it is shorter.
_KINDS = ((False, 0), (False, 0), (True, 0), (True, 2), (True, 4), (True, 6))


def redrawn(problem: Problem, recipe: Recipe, count: int) -> list[Recipe]:
    """Returns inputs of the same kind, with other seeds, shifted bands and slightly smaller values."""
    near = (
        replace(recipe, seed=recipe.seed + SEED_STEP * step)
        .with_fills({name: _perturbed(recipe.fill(name), step, dither) for name in problem.inputs})
        .with_dims({name: _shortened(problem.dims[name], size, eighths) for name, size in recipe.dims})
        for step, (dither, eighths) in zip(range(1, count + 1), itertools.cycle(_KINDS))
    )
    form = problem.form(recipe.choices)
    return [other if form.allows(dict(other.dims)) else replace(other, dims=recipe.dims) for other in near]


def realigned(problem: Problem, recipe: Recipe) -> list[Recipe]:
    """Returns the same values with the start of one dimension cut off, so that tile edges fall elsewhere.

    An original then sees these values as a kernel with another tile size would.
    """
    return [
        replace(recipe, cut=(name, size - shorter)).with_dims({name: shorter})
        for name, size in recipe.dims
        for shorter in sorted({_shortened(problem.dims[name], size, eighths) for eighths in range(8)})
        if shorter != size and problem.form(recipe.choices).allows(dict(recipe.dims) | {name: shorter})
    ]


def _shortened(dim: Dim, size: int, eighths: int) -> int:
    """Takes eighths of a tile off a size. It is never made longer, because a longer sum has more noise."""
    return dim.nearest(size - dim.tile * eighths // 8) if dim.tile and size > dim.tile else size


def _perturbed(fill: TensorFill, step: int, dither: bool) -> TensorFill:
    shift = step + fill.period * step // 7 if fill.pattern in ALONG_AN_AXIS else 0
    return replace(fill, scale=fill.scale * (1 - step / 389), phase=fill.phase + shift, dither=dither)
