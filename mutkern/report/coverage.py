"""Describes, for each dimension and tensor, what a checker reached and what is legal."""

import collections
from collections.abc import Sequence
from typing import Any

from msgspec import UNSET

from mutkern.audit.coverage import Coverage, Reach
from mutkern.audit.subject import Original
from mutkern.corpus import parameters
from mutkern.corpus.domain import Dim, Tensor
from mutkern.corpus.problem import Problem
from mutkern.corpus.recipe import NON_FINITE
from mutkern.corpus.values import Integers, Offsets, Range, UnitRows
from mutkern.report import schema

_UNDECLARED = "not declared"


def describe_coverage(originals: Sequence[Original]) -> list[schema.Coverage]:
    """There is an entry for each declared problem, and for each function that a library's tests call."""
    merged = collections.defaultdict[str, Coverage](Coverage)
    for original in originals:
        for run in original.runs.values():
            for function, seen in run.coverage.items():
                merged[original.problem.name if original.problem else function].merge(seen)
    problems = {original.problem.name: original.problem for original in originals if original.problem}
    return [_entry(name, seen, problems.get(name)) for name, seen in merged.items() if seen.sizes]


def _entry(name: str, seen: Coverage, problem: Problem | None) -> schema.Coverage:
    dims = problem.dims if problem else dict.fromkeys(seen.sizes)
    tensors = problem.inputs if problem else dict.fromkeys(seen.tensors)
    legal = {name: list(options) for name, options in (problem.choices if problem else {}).items()}
    if problem and (kinds := parameters.kinds_of(problem)):
        legal[parameters.NAME] = [parameters.INITIAL, *kinds]
    choices = {
        n: schema.ChoiceCoverage(reached=sorted(seen.choices.get(n, ())), legal=options)
        for n, options in legal.items()
    }
    return schema.Coverage(
        problem=name,
        dims={n: _dim(dim, sorted(seen.sizes[n])) for n, dim in dims.items()},
        tensors={n: _tensor(spec, seen.tensors.get(n, Reach())) for n, spec in tensors.items()},
        choices=choices or UNSET,
        outside=seen.outside or UNSET,
    )


def _dim(dim: Dim | None, sizes: list[int]) -> schema.DimCoverage:
    if dim is None:
        return schema.DimCoverage(reached=sizes, legal=_UNDECLARED)
    legal = f"{dim.low} to {dim.high}" + (f" in steps of {dim.multiple_of}" if dim.multiple_of > 1 else "")
    outside = next((f"is {size}, outside {legal}" for size in sizes if dim.nearest(size) != size), None)
    return schema.DimCoverage(
        reached=sizes, legal=legal, low=dim.low, high=dim.high, tile=dim.tile, outside=outside
    )


def _tensor(spec: Tensor | None, reach: Reach) -> schema.TensorCoverage:
    match spec and spec.values:
        case Range(low, high):
            legal: dict[str, Any] = {"legal": f"{low:g} to {high:g}", "low": low, "high": high}
        case Integers(first, last):
            legal = {"legal": f"{first} to {last}"}
        case Offsets(total):
            legal = {"legal": f"offsets from 0 to {total}"}
        case UnitRows():
            legal = {"legal": "rows of length 1"}
        case _:
            legal = {"legal": "the problem's own" if spec else _UNDECLARED}
    if spec is not None:
        legal["legal"] += "".join(f", or {x}" for x in spec.non_finite) + ", structured" * bool(
            spec.structure
        )
    return schema.TensorCoverage(
        special=[x for x in reach.special if x in NON_FINITE] or UNSET,
        reached=None if reach.low is None or reach.high is None else [reach.low, reach.high],
        strided=reach.strided,
        may_be_strided=spec is not None and bool(spec.axes) and not spec.contiguous,
        outside=reach.outside or None,
        **legal,
    )
