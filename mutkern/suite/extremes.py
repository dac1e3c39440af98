"""The extremes of the legal domain that an input reaches. Of two equal suites, the one with more wins."""

import itertools
from collections.abc import Iterable

from mutkern.corpus.domain import Dim
from mutkern.corpus.edges import MAX_BLOCK_SIZE, RESIDENT_BLOCKS
from mutkern.corpus.problem import Problem
from mutkern.corpus.recipe import Recipe, TensorFill

MIXED = "mixed"  # a pattern that only suites have: many kinds of value in one tensor

Extreme = tuple[str, str]  # a dimension or tensor, or "" for the whole input, and what it reaches


def extremes(problem: Problem, case: Recipe) -> dict[Extreme, float]:
    """Returns an input's extremes with their weights. All tensors together weigh as two tiled dimensions."""
    found: dict[Extreme, float] = dict.fromkeys(case.choices, 1.0)
    for name, size in case.dims:
        dim = problem.dims[name]
        found |= {(name, trait): 1.0 if dim.tile else 0.5 for trait in _of_size(dim, size)}
    # Sizes that are usually equal, such as those of keys and values, get mixed up.
    for (a, first), (b, second) in itertools.permutations(case.dims, 2):
        if first > second and problem.dims[a] == problem.dims[b]:
            found[a, f"above {b}"] = 1.0
    # Values and strides can show little where a row has very few elements.
    if any(size < min(4, problem.dims[name].tile or 0) for name, size in case.dims):
        return found
    for name, spec in problem.form(case.choices).inputs.items():
        fill, traits = case.fill(name), _of_values(case.fill(name))
        if sum(size > 1 for size in spec.sizes(dict(case.dims))) >= min(2, len(spec.axes)):
            traits.append("contiguous" if fill.layout == "contiguous" else "strided")
        found |= {(name, trait): 2 / len(problem.inputs) for trait in traits}
    scales = [case.fill(name).scale for name, spec in problem.inputs.items() if spec.axes]
    sizes = [size for _, size in case.dims]
    whole = {
        "unlike sizes": min(sizes) > 1 and len(set(sizes)) >= min(len(sizes), 5),
        "small": 2.0**-16 < max(scales, default=1) <= 2.0**-4,
        "tiny": max(scales, default=1) <= 2.0**-16,
        "several of everything": all(size > (problem.dims[name].tile or 1) for name, size in case.dims),
    }
    return found | {("", trait): 2.0 for trait, holds in whole.items() if holds}


def reach(problem: Problem, cases: Iterable[Recipe]) -> float:
    """Returns the total weight of the extremes that any of these inputs reaches."""
    return sum({key: weight for case in cases for key, weight in extremes(problem, case).items()}.values())


def _of_size(dim: Dim, size: int) -> list[str]:
    tile = dim.tile or 1
    tests = {
        "empty": size == 0,
        "least": size == dim.nearest(1),
        "below a tile": 0 < size < tile,
        "ragged": size % tile != 0 and size > tile,
        "several": size > tile,
        "many": size > 2 * tile,
        "long": size >= min(dim.high, MAX_BLOCK_SIZE + 1 if dim.tile else 33),
        "very long": size > min(dim.high - tile, RESIDENT_BLOCKS * tile),
    }
    return [trait for trait, holds in tests.items() if holds]


def _of_values(fill: TensorFill) -> list[str]:
    is_full = fill.scale > 0.5
    tests = {
        "spread": is_full and fill.pattern in ("uniform", MIXED),
        "moderate": fill.pattern == MIXED or 2.0**-8 < fill.scale <= 0.5,
        "at an end": is_full and fill.pattern in (MIXED, "extreme", "negative-extreme", "bands", "gaps"),
        "zero": fill.pattern in (MIXED, "least", "sparse"),
        "tied": fill.pattern in (MIXED, "ties", "repeat", "signs"),
        fill.non_finite: bool(fill.non_finite),
    }
    return [trait for trait, holds in tests.items() if holds]
