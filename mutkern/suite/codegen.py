"""Generates the parts of a checker that differ between problems: the signature and the test cases."""

import ast
import enum
import math
from collections.abc import Mapping, Sequence

import torch

from mutkern.corpus.choices import label_of
from mutkern.corpus.domain import Tensor
from mutkern.corpus.layouts import lay_out
from mutkern.corpus.patterns import PATTERNS
from mutkern.corpus.problem import Problem
from mutkern.corpus.recipe import CONTINUED, Recipe, TensorFill
from mutkern.corpus.values import PADDED_BELOW, Custom, Integers, Offsets, Range, representable
from mutkern.suite.cases import SCATTERED, mixing
from mutkern.suite.extremes import MIXED
from mutkern.suite.source_extract import ProblemCode

LINE_WIDTH = 110
_DITHER = " * (1 - s.rand(s.shape) / 256)"


def signature_source(problem: Problem, copied: ProblemCode) -> str:
    """Returns the function `signature` and two tables, and adds what they refer to to `copied`."""
    forms, inputs = [problem.form(choices) for choices in problem.combinations], {}
    for name, spec in problem.inputs.items():
        dtypes = [form.inputs[name].dtype for form in forms if name in form.inputs] or [spec.dtype]
        inputs[name] = f"({_shape(spec)}, {spec.dtype}, {_legal(name, spec, dtypes, copied)})"
    for kind in {
        type(x) for values in problem.arguments.values() for x in values if isinstance(x, enum.Enum)
    }:
        copied.add_class(kind)
    updates = {name: f'"{spec.updates}"' for name, spec in problem.outputs.items() if spec.updates}
    structured = {name: spec.structure for name, spec in problem.inputs.items() if spec.structure}
    structures = {n: copied.expression(f, f"the structure of {n}") for n, f in structured.items()}
    outputs = {}
    for name, spec in problem.outputs.items():
        compare_by = copied.expression(spec.compare_by, f"compare_by of {name}") if spec.compare_by else None
        outputs[name] = f"({_shape(spec)}, {spec.dtype}, {compare_by})"
    return (
        f"def signature({', '.join(f'{name}: int' for name in problem.dims)}) -> tuple[dict, dict]:\n"
        '    """Returns the shapes and dtypes, the inputs\' legal values, and the outputs\' compare_by."""\n'
        f"{_table('    inputs = ', inputs, '')}\n{_table('    outputs = ', outputs, '')}\n"
        "    return inputs, outputs\n\n\n"
        f"# The input that holds each output that is written in place.\n{_table('UPDATES = ', updates, '')}\n"
        f"{_table('STRUCTURES = ', structures, '')}"
    )


def _shape(spec: Tensor) -> str:
    return ast.unparse(ast.parse(f"({''.join(f'{axis},' for axis in spec.axes)})"))


def _legal(name: str, spec: Tensor, dtypes: Sequence[torch.dtype], copied: ProblemCode) -> str:
    match spec.values:
        case Range(low, high) if any(dtype.is_floating_point for dtype in dtypes):
            lows, highs = zip(
                *(representable(low, high, t) for t in dtypes if t.is_floating_point), strict=True
            )
            ends = zip((low, high), (max(lows), min(highs)), strict=True)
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
    form = problem.form(case.choices)
    dims, fills = dict(case.dims), [(name, case.fill(name)) for name in form.inputs]
    shapes = {name: spec.sizes(dims) for name, spec in form.inputs.items()}
    values = {n: _values(problem, n, fill, shapes[n] or (1,)) for n, fill in fills if 0 not in shapes[n]}
    tables = {
        "sizes": {name: str(dims[name]) for name in problem.dims},
        "values": {name: f"lambda s: {text}" for name, text in values.items() if text != "uniform(s)"},
        "strides": {
            name: str(_strides(shapes[name], fill, number))
            for number, (name, fill) in enumerate(fills)
            if fill.layout not in ("contiguous", "offset") and math.prod(shapes[name]) > 1
        },
        "arguments": {name: _literal(form.options[name]) for name in problem.arguments},
        "dtypes": {n: str(t.dtype) for n, t in form.inputs.items() if t.dtype != problem.inputs[n].dtype},
        "output_dtypes": {
            n: str(t.dtype) for n, t in form.outputs.items() if t.dtype != problem.outputs[n].dtype
        },
        "non_finite": {
            n: _literal((float(f.non_finite), PADDED_BELOW * f.scale)) for n, f in fills if f.non_finite
        },
        "limits": {name: f"({', '.join(map(str, errors))})" for name, errors in limits.items()},
    }
    lines = [_table(f"        {key}=", t, ",") for key, t in tables.items() if t or key == "limits"]
    others = {
        "misaligned": tuple(name for name, fill in fills if fill.layout == "offset"),
        "same_draw": tuple(name for name, fill in fills if fill.shared_draw),
        "padding": "-math.inf" if case.poison == "negative-huge" else "",
        "seed": case.seed,
        "absent": tuple(name for name in problem.inputs if name not in form.inputs),
        "omitted": tuple(name for name in problem.outputs if name not in form.outputs),
        "earlier_calls": case.earlier_calls * (case.history == CONTINUED),
    }
    lines += [f"        {key}={value},".replace("'", '"') for key, value in others.items() if value]
    return "\n".join(["    Case(", *lines, "    )"])


def _literal(value: object) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value).replace("inf", "math.inf").replace("nan", "math.nan")
    return label_of(value)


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
