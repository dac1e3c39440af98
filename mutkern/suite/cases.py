"""The inputs that a suite may choose from. Each is a recipe, which the emitted code draws in its own way."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from mutkern.corpus.layouts import LAYOUTS
from mutkern.corpus.patterns import PATTERNS
from mutkern.corpus.problem import Problem
from mutkern.corpus.recipe import Fill, Recipe
from mutkern.corpus.sizes import names_in
from mutkern.witness.candidates import aligned, ragged, shrunk_to

MIXED = "mixed"  # many kinds of value in one tensor
SCATTERED = "scattered"  # reversed, stepped and padded at once
_KINDS_IN_A_MIX = 11
_LONG = 1024  # a block has no more threads


@dataclass(frozen=True)
class _SuiteFill(Fill):
    """One with a pattern or layout that only suites have."""

    def __post_init__(self) -> None:
        pass


def altered(fill: Fill, **changes: Any) -> Fill:
    fields = vars(fill) | changes
    return (Fill if fields["pattern"] in PATTERNS and fields["layout"] in LAYOUTS else _SuiteFill)(**fields)


def from_domain(problem: Problem) -> list[Recipe]:
    """Each has several extremes at once. None depends on any fault."""
    wide, *others = _shapes(problem)
    values = [{}, *(dict.fromkeys(problem.inputs, Fill(scale=2.0**-bits)) for bits in (5, 12))]
    cases = [_laid_out(problem, wide.with_fills(fills), SCATTERED) for fills in values]
    for number, shape in enumerate((wide, *others)):
        first, second = (SCATTERED, "contiguous") if number % 2 else ("padded", SCATTERED)
        cases += [_laid_out(problem, shape, first), _laid_out(problem, _mixed(problem, shape), second)]
    cases += [
        _mixed(problem, wide),
        wide,
        _laid_out(problem, replace(_mixed(problem, wide), seed=2), "reversed"),
    ]
    cases += [
        _laid_out(problem, wide.with_fills(_mixed_fills(problem, [name])), SCATTERED)
        for name in problem.inputs
    ]
    return list(dict.fromkeys(cases))


def from_witness(problem: Problem, witness: Recipe) -> list[Recipe]:
    """The witness, and inputs that join what it has to what most other faults need."""
    plain = {n: altered(f, layout="padded") for n, f in witness.fills if f.layout == "broadcast"}
    own = replace(witness.compact.last_call, schedule="ordinary", seed=0).with_fills(plain)
    wide, usual = _shapes(problem)[0], dict(ragged(problem).dims)
    # The witness's sizes where they are special, and sizes above one elsewhere.
    special = {
        n: size for n, size in own.dims if size != usual[n] and (problem.dims[n].tile or size > usual[n])
    }
    grown = shrunk_to(problem, own.with_dims(usual | special), max(_most_work(problem), own.work), *special)
    cases = [own, grown, replace(own, dims=wide.dims)]
    if not any(fill.layout != "contiguous" for _, fill in own.fills):
        cases[1:] = [_laid_out(problem, case, SCATTERED) for case in cases[1:]]
    return list(dict.fromkeys(cases))


def recombined(problem: Problem, chosen: Sequence[Recipe]) -> list[Recipe]:
    """From inputs that have proved useful: each in other layouts, and its sizes with another's values."""
    cases = [_laid_out(problem, case, layout) for case in chosen for layout in ("contiguous", SCATTERED)]
    for a, b in itertools.permutations(chosen, 2):
        fills = {name: altered(b.fill(name), layout=a.fill(name).layout) for name in problem.inputs}
        cases.append(replace(b, dims=a.dims).with_fills(fills))
    return cases


def _most_work(problem: Problem) -> int:
    usual = ragged(problem).work
    return max(usual, min(2 * problem.max_work, max(min(8 * usual, 2**19), 2**14)))


def _shapes(problem: Problem) -> list[Recipe]:
    """First the one with several of everything."""
    dims, usual, most = problem.dims, ragged(problem), _most_work(problem)
    untiled = [name for name, dim in dims.items() if not dim.tile]
    count = {1: [_KINDS_IN_A_MIX], 2: [3, 4]}.get(len(untiled), [2, 3, 2])
    sizes = {name: 2 * dim.tile + 3 + 2 * i for i, (name, dim) in enumerate(dims.items()) if dim.tile}
    sizes |= {name: count[i % len(count)] for i, name in enumerate(untiled)}
    shapes = [_grown(problem, usual, sizes, most), usual, aligned(problem)]
    shapes.append(usual.with_dims({n: dim.nearest(dim.tile // 2 - 1) for n, dim in dims.items() if dim.tile}))
    shapes.append(usual.with_dims({name: dim.low for name, dim in dims.items() if dim.tile}))
    shapes.append(usual.with_dims({name: dim.low for name, dim in dims.items()}))
    for name, dim in dims.items():
        longest = dim.nearest(max(_LONG, 4 * (dim.tile or 1)) + (dim.tile or 1) + 3 if dim.tile else 67)
        shapes.append(shrunk_to(problem, usual.with_dims({name: longest}), most, name))
    shapes = [shrunk_to(problem, shape, most) for shape in shapes]
    # Each dimension at its end, where the others can make room for that.
    least = usual.with_dims(
        {name: dim.nearest(dim.tile // 2 + 1 if dim.tile else 1) for name, dim in dims.items()}
    )
    for name, dim in dims.items():
        end = dim.nearest(dim.high - 3) if dim.high > 8 * (dim.tile or dim.high) else dim.high
        fuller = _grown(
            problem, least.with_dims({name: end}), {n: size for n, size in usual.dims if n != name}, most
        )
        shapes += [fuller] if fuller.work <= problem.max_work else []
    return list(dict.fromkeys(shapes))


def _grown(problem: Problem, recipe: Recipe, sizes: dict[str, int], most_work: int) -> Recipe:
    """Each of these sizes in turn, if there is room for it."""
    for name, size in sizes.items():
        if (larger := recipe.with_dims({name: problem.dims[name].nearest(size)})).work <= most_work:
            recipe = larger
    return recipe


def _mixed(problem: Problem, shape: Recipe) -> Recipe:
    return shape.with_fills(_mixed_fills(problem, list(problem.inputs)))


def _mixed_fills(problem: Problem, names: list[str]) -> dict[str, Fill]:
    return {name: altered(Fill(), pattern=MIXED) for name in names if problem.inputs[name].axes}


def mixing(problem: Problem, name: str, shape: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
    """The axes along which a mixed tensor's kind changes, and how often. Tiled ones keep it if they can."""
    axes = problem.inputs[name].axes
    untiled = [i for i, axis in enumerate(axes) if not any(problem.dims[n].tile for n in names_in(axis))]
    if free := tuple(i for i in untiled if shape[i] > 1 and names_in(axes[i])):
        return free, 1
    axis = next((i for i, size in enumerate(shape) if size > 1), 0)
    return (axis,), max(1, shape[axis] // _KINDS_IN_A_MIX)


def _laid_out(problem: Problem, recipe: Recipe, layout: str) -> Recipe:
    free = [name for name, spec in problem.inputs.items() if spec.axes and not spec.contiguous]
    return recipe.with_fills({name: altered(recipe.fill(name), layout=layout) for name in free})


def extremes(problem: Problem, case: Recipe) -> set[tuple[str, str]]:
    """The parts of the legal domain that it reaches, each with its dimension or tensor."""
    found = set()
    for name, size in case.dims:
        dim = problem.dims[name]
        tile = dim.tile or 1
        tests = {
            "least": size == dim.low,
            "below a tile": size < tile,
            "ragged": size % tile != 0 and size > tile,
            "several": size > tile,
            "many": size > 2 * tile,
            "long": size >= min(dim.high, _LONG + 1 if dim.tile else 33),
            "most": size > dim.high - tile,
        }
        found |= {(name, extreme) for extreme, holds in tests.items() if holds}
    for name, spec in problem.inputs.items():
        fill = case.fill(name)
        is_mixed, is_full = fill.pattern == MIXED, fill.scale > 0.5
        is_large = sum(size > 1 for size in spec.sizes(dict(case.dims))) >= min(2, len(spec.axes))
        tests = {
            "strided": fill.layout != "contiguous" and is_large,
            "contiguous": fill.layout == "contiguous" and is_large,
            "spread": is_full and fill.pattern in ("uniform", MIXED),
            "moderate": is_mixed or 2.0**-8 < fill.scale <= 0.5,
            "tiny": fill.scale <= 2.0**-8 or fill.pattern == "magnitudes",
            "at an end": is_full and fill.pattern in (MIXED, "extreme", "negative-extreme", "bands", "gaps"),
            "zero": fill.pattern in (MIXED, "least", "sparse"),
            "tied": fill.pattern in (MIXED, "ties", "repeat", "signs"),
        }
        found |= {(name, extreme) for extreme, holds in tests.items() if holds}
    return found
