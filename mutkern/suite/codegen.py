"""Generates the parts of a checker that differ between problems: the signature and the test cases."""

import ast
import math
from collections.abc import Mapping, Sequence

import torch

from mutkern.corpus.domain import Tensor
from mutkern.corpus.layouts import lay_out
from mutkern.corpus.patterns import PATTERNS
from mutkern.corpus.problem import Problem
from mutkern.corpus.recipe import Recipe, TensorFill
from mutkern.corpus.values import Custom, Integers, Offsets, Range, representable
from mutkern.suite.cases import SCATTERED, mixing
from mutkern.suite.extremes import MIXED
from mutkern.suite.source_extract import ProblemCode

LINE_WIDTH = 110
_DITHER = " * (1 - s.rand(s.shape) / 256)"


def signature_source(problem: Problem, copied: ProblemCode) -> str:
    """Returns the function `signature`, and adds the functions that it refers to to `copied`."""
    inputs = {n: f"({_shape(t)}, {t.dtype}, {_legal(n, t, copied)})" for n, t in problem.inputs.items()}
    outputs = {}
    for name, spec in problem.outputs.items():
        compare_by = copied.expression(spec.compare_by, f"compare_by of {name}") if spec.compare_by else None
        outputs[name] = f"({_shape(spec)}, {spec.dtype}, {compare_by})"
    return (
        f"def signature({', '.join(f'{name}: int' for name in problem.dims)}) -> tuple[dict, dict]:\n"
        '    """Returns the shapes and dtypes, the inputs\' legal values, and the outputs\' compare_by."""\n'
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
    """Returns a `Case(...)` expression, indented as an item of a list."""
    dims, fills = dict(case.dims), [(name, case.fill(name)) for name in problem.inputs]
    shapes = {name: spec.sizes(dims) for name, spec in problem.inputs.items()}
    values = {name: _values(problem, name, fill, shapes[name] or (1,)) for name, fill in fills}
    tables = {
        "sizes": {name: str(dims[name]) for name in problem.dims},
        "values": {name: f"lambda s: {text}" for name, text in values.items() if text != "uniform(s)"},
        "strides": {
            name: str(_strides(shapes[name], fill, number))
            for number, (name, fill) in enumerate(fills)
            if fill.layout not in ("contiguous", "offset") and math.prod(shapes[name]) > 1
        },
        "limits": {name: f"({', '.join(map(str, errors))})" for name, errors in limits.items()},
    }
    lines = [_table(f"        {key}=", t, ",") for key, t in tables.items() if t or key == "limits"]
    others = {
        "misaligned": tuple(name for name, fill in fills if fill.layout == "offset"),
        "same_draw": tuple(name for name, fill in fills if fill.shared_draw),
        "padding": "-math.inf" if case.poison == "negative-huge" else "",
        "seed": case.seed,
    }
    lines += [f"        {key}={value},".replace("'", '"') for key, value in others.items() if value]
    return "\n".join(["    Case(", *lines, "    )"])


def _values(problem: Problem, name: str, fill: TensorFill, shape: tuple[int, ...]) -> str:
    """Returns an expression for a tensor's amplitudes, in which `s` is the sampler."""
    arguments: Mapping[str, object]
    if fill.pattern == MIXED:
        axes, period = mixing(problem, name, shape)
        function, arguments = "mixed", {"axes": axes, "period": period}
    else:
        function, arguments = PATTERNS[fill.pattern].__name__, fill.arguments(shape)
    given = [f", {key}={v}" for key, v in arguments.items() if v != getattr(TensorFill, key, None)]
    exponent = math.log2(fill.scale)
    scale = f" * 2**{exponent:.0f}" if exponent.is_integer() else f" * {fill.scale!r}"
    return f"{function}(s{''.join(given)})" + scale * (fill.scale != 1) + _DITHER * fill.dither


def _strides(shape: tuple[int, ...], fill: TensorFill, number: int) -> tuple[int, ...]:
    """Returns the strides of an input. They differ between inputs, so that a kernel cannot mix them up."""
    if fill.layout not in (SCATTERED, "padded"):
        return lay_out(torch.empty(shape, dtype=torch.uint8), fill.layout, fill.axis, 0).stride()
    is_scattered = fill.layout == SCATTERED
    strides, extent = [], 2 + number % 2 if is_scattered else 1
    for size in shape if is_scattered else shape[::-1]:
        strides.append(extent)
        extent = extent * size + 1 + number
    return tuple(strides if is_scattered else strides[::-1])


def _table(head: str, table: Mapping[str, str], tail: str) -> str:
    """Formats a dict literal as a formatter would: on one line if it fits, or with one item a line."""
    items = [f'"{name}": {text}' for name, text in table.items()]
    if len(line := f"{head}{{{', '.join(items)}}}{tail}") <= LINE_WIDTH:
        return line
    indent = " " * (len(head) - len(head.lstrip()))
    return "\n".join([f"{head}{{", *(f"{indent}    {item}," for item in items), f"{indent}}}{tail}"])
