"""For each dimension and tensor, what a checker reached against what is legal."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mutkern.audit.coverage import Coverage, Reach
from mutkern.audit.run import Original
from mutkern.corpus.domain import Dim, Tensor
from mutkern.corpus.values import Integers, Offsets, Range, UnitRows
from mutkern.files import Json


def describe_coverage(originals: Sequence[Original]) -> list[Json]:
    problems = {o.problem.name: o.problem for o in originals}
    merged = {name: Coverage() for name in problems}
    for original in originals:
        for run in original.runs.values():
            merged[original.problem.name].merge(run.coverage or Coverage())
    return [
        {
            "problem": name,
            "dims": {n: _dim(dim, merged[name].sizes[n]) for n, dim in problem.dims.items()},
            "tensors": {n: _tensor(spec, merged[name].tensors[n]) for n, spec in problem.inputs.items()},
        }
        for name, problem in problems.items()
        if merged[name].sizes
    ]


def _dim(dim: Dim, sizes: set[int]) -> Json:
    legal = f"{dim.low} to {dim.high}" + (f" in steps of {dim.multiple_of}" if dim.multiple_of > 1 else "")
    stray = next((size for size in sorted(sizes) if dim.nearest(size) != size), None)
    return {
        "reached": sorted(sizes),
        "legal": legal,
        "low": dim.low,
        "high": dim.high,
        "tile": dim.tile,
        "outside": None if stray is None else f"is {stray}, outside {legal}",
    }


def _tensor(spec: Tensor, reach: Reach) -> Json:
    match spec.values:
        case Range(low, high):
            legal: Json = {"legal": f"{low:g} to {high:g}", "low": low, "high": high}
        case Integers(first, last):
            legal = {"legal": f"{first} to {last}"}
        case Offsets(total):
            legal = {"legal": f"offsets from 0 to {total}"}
        case other:
            legal = {"legal": "rows of length 1" if isinstance(other, UnitRows) else "the problem's own"}
    return {
        "reached": [reach.low, reach.high] if math.isfinite(reach.low) else None,
        **legal,
        "strided": reach.strided,
        "may_be_strided": bool(spec.axes) and not spec.contiguous,
        "outside": reach.outside or None,
    }
