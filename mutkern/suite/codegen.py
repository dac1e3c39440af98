"""A problem's signature and a suite's inputs, as the Python that a checker holds."""

from __future__ import annotations

import ast
import math
from collections.abc import Mapping, Sequence

import torch

from mutkern.corpus.domain import Tensor
from mutkern.corpus.layouts import lay_out
from mutkern.corpus.patterns import ALONG_AN_AXIS
from mutkern.corpus.problem import Problem
from mutkern.corpus.recipe import Recipe, TensorFill
from mutkern.corpus.values import Custom, Integers, Offsets, Range, representable
from mutkern.suite.cases import SCATTERED, mixing
from mutkern.suite.extremes import MIXED
from mutkern.suite.source_extract import ProblemCode

# Each has the character of the pattern in corpus/patterns.py. `s` is the shape, and `at` the position.
_PATTERNS = {
    "uniform": "uniform(s)",
    "bell": "uniform((4, *s)).mean(0)",
    "magnitudes": "magnitudes(s)",
    "positive": "unit(s)",
    "negative": "-unit(s)",
    "extreme": "constant(s, 1)",
    "negative-extreme": "constant(s, -1)",
    "least": "constant(s, 0)",
    "signs": "uniform(s).sign()",
    "sparse": "uniform(s).sign() * (unit(s) * ({period} + 1) < 1)",
    "offset": "1 - unit(s) / 2**10",
    "ties": "1 - unit(s) / 2**21",
    "cancelling": "(1 - {at} % 2 * 2) * (1 - unit(s) / 64)",
    "bands": "peaks({at} // {period} % 2 == 0)",
    "spike": "peaks({at} % s[{axis}] == 0)",
    "channels": "channels(s, {axis})",
    "repeat": "repeat(s, {axis}, {period})",
    "gaps": "torch.where({at} // {period} % 2 == 0, -1.0, uniform(s))",
    "ramp": "1 - (s[{axis}] - 1 - {at} % s[{axis}]).double() / s[{axis}] * 2.0**{steepness}",
    "comb": "torch.where({at} % {period} == 0, (1 + unit(s)) / 2, uniform(s) / 128)",
}
LINE_WIDTH = 110


def signature_source(problem: Problem, copied: ProblemCode) -> str:
    inputs = {n: f"({_shape(t)}, {t.dtype}, {_legal(n, t, copied)})" for n, t in problem.inputs.items()}
    outputs = {}
    for name, spec in problem.outputs.items():
        compare_by = copied.expression(spec.compare_by, f"compare_by of {name}") if spec.compare_by else None
        outputs[name] = f"({_shape(spec)}, {spec.dtype}, {compare_by})"
    return (
        f"def signature({', '.join(f'{name}: int' for name in problem.dims)}) -> tuple[dict, dict]:\n"
        '    """Shape, dtype, and the legal values of an input or what is compared for an output."""\n'
        f"{_table('    inputs = ', inputs, '')}\n{_table('    outputs = ', outputs, '')}\n"
        "    return inputs, outputs"
    )


def _shape(spec: Tensor) -> str:
    return ast.unparse(ast.parse(f"({''.join(f'{axis},' for axis in spec.axes)})"))


def _legal(name: str, spec: Tensor, copied: ProblemCode) -> str:
    match spec.values:
        case Range(low, high) if spec.dtype.is_floating_point:
            ends = zip((low, high), representable(low, high, spec.dtype), strict=True)
            return "between({}, {})".format(*(given if given == held else held for given, held in ends))
        case Range(low, high):
            return f"between({math.ceil(low)}, {math.floor(high)})"
        case Integers(first, last) as integers:
            options = [f"padding={integers.padding}"] * (integers.padding is not None)
            options += ["distinct=True"] * integers.distinct
            return ast.unparse(ast.parse(f"integers({', '.join([str(first), str(last), *options])})"))
        case Offsets(total):
            return ast.unparse(ast.parse(f"offsets({total})"))
        case Custom(make):
            return copied.expression(make, f"the function of {name}")
    return "unit_rows"


def case_source(problem: Problem, case: Recipe, limits: Mapping[str, Sequence[float]]) -> str:
    """Indented for its place in a list."""
    dims, fills = dict(case.dims), [(name, case.fill(name)) for name in problem.inputs]
    shapes = {name: spec.sizes(dims) for name, spec in problem.inputs.items()}
    values = {name: _values(problem, name, fill, shapes[name] or (1,)) for name, fill in fills}
    tables = {
        "sizes": {name: str(dims[name]) for name in problem.dims},
        "values": {
            name: f"lambda s: {text}" for name, text in values.items() if text != _PATTERNS["uniform"]
        },
        "strides": {
            name: str(_strides(shapes[name], fill, number))
            for number, (name, fill) in enumerate(fills)
            if fill.layout not in ("contiguous", "offset") and math.prod(shapes[name]) > 1
        },
        "limits": {name: f"({', '.join(map(str, own))})" for name, own in limits.items()},
    }
    lines = [
        _table(f"        {key}=", table, ",") for key, table in tables.items() if table or key == "limits"
    ]
    others = {
        "misaligned": tuple(name for name, fill in fills if fill.layout == "offset"),
        "same_draw": tuple(name for name, fill in fills if fill.shared_draw),
        "padding": "-math.inf" if case.poison == "negative-huge" else "",
        "seed": case.seed,
    }
    lines += [f"        {key}={value},".replace("'", '"') for key, value in others.items() if value]
    return "\n".join(["    Case(", *lines, "    )"])


def _values(problem: Problem, name: str, fill: TensorFill, shape: tuple[int, ...]) -> str:
    if fill.pattern == MIXED:
        axes, period = mixing(problem, name, shape)
        text = f"mixed(s, {axes}{f', {period}' * (period > 1)})"
    else:
        axis, phase = fill.axis % len(shape), fill.phase * (fill.pattern in ALONG_AN_AXIS)
        at = f"position(s, {axis}{f', {phase}' * bool(phase)})"
        text = _PATTERNS[fill.pattern].format(
            at=at, axis=axis, period=fill.period, steepness=1 - fill.period % 24
        )
    factors = [
        f"2**{round(math.log2(fill.scale))}" if math.log2(fill.scale).is_integer() else repr(fill.scale)
    ]
    factors = factors * (fill.scale != 1) + ["(1 - unit(s) / 256)"] * fill.dither
    is_sum = isinstance(ast.parse(text, mode="eval").body, ast.BinOp)
    return " * ".join([f"({text})" if is_sum and factors else text, *factors])


def _strides(shape: tuple[int, ...], fill: TensorFill, number: int) -> tuple[int, ...]:
    """Tensors of one shape get different ones, so that using another's strides shows."""
    if fill.layout not in (SCATTERED, "padded"):
        return lay_out(torch.empty(shape, dtype=torch.uint8), fill.layout, fill.axis, 0).stride()
    is_scattered = fill.layout == SCATTERED
    strides, extent = [], 2 + number % 2 if is_scattered else 1
    for size in shape if is_scattered else shape[::-1]:
        strides.append(extent)
        extent = extent * size + 1 + number
    return tuple(strides if is_scattered else strides[::-1])


def _table(head: str, table: Mapping[str, str], tail: str) -> str:
    items = [f'"{name}": {text}' for name, text in table.items()]
    if len(line := f"{head}{{{', '.join(items)}}}{tail}") <= LINE_WIDTH:
        return line
    indent = " " * (len(head) - len(head.lstrip()))
    return "\n".join([f"{head}{{", *(f"{indent}    {item}," for item in items), f"{indent}}}{tail}"])
