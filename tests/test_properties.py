"""Seeded property tests of the pattern matcher, the recipes and the simulator's integer instructions."""

import ast
import itertools
import json
import math
import random
import struct
from fractions import Fraction

import instruction_cases
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mutkern import Dim, Implementation, Integers, Offsets, Problem, Range, Tensor, UnitRows
from mutkern.corpus.layouts import LAYOUTS
from mutkern.corpus.patterns import PATTERNS
from mutkern.corpus.recipe import Recipe, TensorFill
from mutkern.device import choose, open_device
from mutkern.device.arguments import bind, storage_bytes
from mutkern.device.base import RunOptions, Trace
from mutkern.mutate import examples
from mutkern.mutate.pattern import Pattern
from mutkern.mutate.rewrite import narrowest_edit, splice
from mutkern.mutate.rule import Context, Form

# These group alike in C++ and Python, so Python's own parser can judge both.
OPERATORS = ("+", "-", "*", "/", "<<", "&", "|")
TREES = st.recursive(
    st.sampled_from(["i", "j", "n", "2"]),
    lambda inner: st.tuples(inner, st.sampled_from(OPERATORS), inner),
    max_leaves=7,
)


def spelled(tree):
    return tree if isinstance(tree, str) else f"({spelled(tree[0])} {tree[1]} {spelled(tree[2])})"


def edited_trees(tree, edit):
    if not isinstance(tree, str):
        left, operator, right = tree
        yield from filter(None, [edit(*tree)])
        yield from ((new, operator, right) for new in edited_trees(left, edit))
        yield from ((left, operator, new) for new in edited_trees(right, edit))


@pytest.mark.parametrize("language", ["cuda", "triton"])
@given(
    TREES,
    st.sampled_from(OPERATORS),
    st.sampled_from(OPERATORS),
    st.sampled_from(["", " ", "\t "]),
    st.integers(0, 3),
)
def test_a_rule_edits_exactly_the_matching_subtrees_whatever_the_spelling(
    language, tree, old, new, gap, kind
):
    pattern, replacement, edit = [
        (f"$A {old} $B", f"$A {new} $B", lambda a, o, b: o == old and (a, new, b)),
        (f"$A {old} $B", f"$B {new} ($A - 2)", lambda a, o, b: o == old and (b, new, (a, "-", "2"))),
        (f"$A {old} $B", "$B", lambda a, o, b: o == old and b),
        (f"$A {old} $A", f"$A {new} 2", lambda a, o, b: o == old and a == b and (a, new, "2")),
    ][kind]
    source = examples.SOURCES[language]
    form = Form(language, Pattern(pattern, source), Pattern(replacement, source), ("", ""))
    code = ast.unparse(ast.parse(spelled(tree))).replace(" ", gap)
    text = examples.framed(language, f"result = {code}" + ";" * (language == "cuda"))
    sites = [site.text for site in form.sites(source(text), Context(frozenset(), {}))]
    found = (site.partition("result = ")[2].partition("\n")[0].rstrip(";") for site in sites)
    assert sorted(ast.dump(ast.parse(new)) for new in found) == sorted(
        ast.dump(ast.parse(spelled(new))) for new in edited_trees(tree, edit)
    )


@given(st.text("ab\n", max_size=12), st.text("ab\n", max_size=12))
def test_an_edit_gives_back_the_text_that_it_was_taken_from(before, after):
    assert splice(before, [narrowest_edit(before, after)]) == after


PROBLEM = Problem(
    name="everything",
    dims={"M": Dim(1, 9), "N": Dim(2, 40, multiple_of=2)},
    inputs={
        "real": Tensor("M N", Range(-0.3, 7.1), dtype=torch.bfloat16),
        "negative": Tensor("N M 2", Range(-5, -1e-3)),
        "rows": Tensor("M N", UnitRows()),
        "picks": Tensor("M cdiv(N,2)", Integers(0, "N-1", distinct=True), dtype=torch.int32),
        "starts": Tensor("M+1", Offsets("N"), dtype=torch.int64),
    },
    outputs={"y": Tensor("M")},
    reference=None,
    implementations=[Implementation("unused.py")],
)
FILLS = st.builds(
    TensorFill,
    st.sampled_from(list(PATTERNS)),
    st.floats(2**-40, 1),
    st.integers(0, 3),
    st.integers(1, 50),
    st.integers(0, 50),
    st.booleans(),
    st.booleans(),
    st.sampled_from(LAYOUTS),
)


@settings(max_examples=300)
@given(st.integers(1, 9), st.integers(1, 20), st.lists(FILLS, min_size=5, max_size=5), st.integers(0, 2**40))
def test_any_recipe_gives_a_legal_input_and_always_the_same(m, half, fills, seed):
    recipe = Recipe((("M", m), ("N", n := 2 * half)), tuple(zip(PROBLEM.inputs, fills, strict=True)), seed)
    real, negative, rows, picks, starts = tensors = recipe.build(PROBLEM)
    assert [tuple(x.shape) for x in tensors] == [(m, n), (n, m, 2), (m, n), (m, half), (m + 1,)]
    assert -0.3 <= float(real.min()) <= float(real.max()) <= 7.1
    assert -5 <= float(negative.min()) <= float(negative.max()) <= -1e-3
    assert float((rows.double().norm(dim=-1) - 1).abs().max()) < 2**-22
    assert all(len(set(row) & set(range(n))) == half for row in picks.tolist())
    assert starts.tolist() == sorted(starts.tolist()) and (starts[0], starts[-1]) == (0, n)
    torch.manual_seed(seed)
    again = Recipe.from_json(json.loads(json.dumps(recipe.to_json()))).build(PROBLEM)
    for x, y in zip(tensors, again, strict=True):
        assert x.stride() == y.stride() and torch.equal(storage_bytes(x), storage_bytes(y))


def truncated(a, b):
    return int(Fraction(a, b))


# From the PTX specification, on unbounded integers.
INTEGER = {
    "add": lambda a, b, bits: a + b,
    "sub": lambda a, b, bits: a - b,
    "mul.lo": lambda a, b, bits: a * b,
    "mul.hi": lambda a, b, bits: a * b >> bits,
    "div": lambda a, b, bits: truncated(a, b) if b else None,
    "rem": lambda a, b, bits: a - b * truncated(a, b) if b else None,
    "min": lambda a, b, bits: min(a, b),
    "max": lambda a, b, bits: max(a, b),
}
TYPES = [f"{kind}{bits}" for kind in "su" for bits in (16, 32, 64)]


def as_number(bits, type):
    width = int(type[1:])
    bits %= 2**width
    return bits - 2**width * (type[0] == "s" and bits >> width - 1)


def clamped(value, type):
    width = int(type[1:]) - (type[0] == "s")
    return min(max(value, -(2**width) * (type[0] == "s")), 2**width - 1)


def simulate(case, *columns):
    kernel, results = instruction_cases.kernel(case), torch.zeros(len(columns[0]), dtype=torch.int64)
    rows = np.array(
        [[value % 2**64 for value in (*row, 0, 0, 0)][:4] for row in zip(*columns, strict=True)], np.uint64
    )
    launch = bind(kernel, (1, 1, 1), (len(rows), 1, 1), 0, [torch.from_numpy(rows.view(np.int64)), results])
    open_device(choose("cpu")).load(kernel)(launch, RunOptions(), Trace())
    return results.tolist()


def integers(generator, type):
    """Of every size, and often next to a power of two."""
    for _ in range(instruction_cases.THREADS):
        bits = generator.randint(0, int(type[1:]))
        value = generator.choice([generator.getrandbits(bits), 2**bits + generator.randint(-2, 2)])
        yield as_number(generator.choice([value, -value]), type)


@pytest.mark.parametrize("type", TYPES)
def test_integer_instructions_follow_the_specification(type):
    generator, bits = random.Random(type), int(type[1:])
    a, b = list(integers(generator, type)), list(integers(generator, type))
    for name, model in INTEGER.items():
        for x, y, got in zip(
            a, b, simulate(f"{name}.{type} d_{type}, a_{type}, b_{type}", a, b), strict=True
        ):
            assert (wanted := model(x, y, bits)) is None or (got - wanted) % 2**bits == 0, (name, x, y)
    counts = [generator.choice([generator.randrange(bits + 3), generator.getrandbits(32)]) for _ in a]
    for opcode, model in ((f"shr.{type}", lambda x, n: x >> n), (f"shl.b{bits}", lambda x, n: x << n)):
        for x, n, got in zip(
            a, counts, simulate(f"{opcode} d_{type}, a_{type}, b_u32", a, counts), strict=True
        ):
            assert (got - model(x, min(n, bits))) % 2**bits == 0, (opcode, x, n)


@pytest.mark.parametrize("source", TYPES)
def test_conversions_from_integers_follow_the_specification(source):
    values = list(integers(random.Random(source), source))
    for target, saturates in itertools.product(TYPES, (False, True)):
        results = simulate(f"cvt{'.sat' * saturates}.{target}.{source} d_{target}, a_{source}", values)
        wanted = [clamped(value, target) if saturates else as_number(value, target) for value in values]
        assert [as_number(bits, target) for bits in results] == wanted, (target, saturates)
    for mode, rounded in {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}.items():
        for value, bits in zip(
            values, simulate(f"cvt.{mode}.f32.{source} d_f32, a_{source}", values), strict=True
        ):
            step = 2 ** max(0, abs(value).bit_length() - 24)
            assert struct.unpack("<f", struct.pack("<I", bits))[0] == rounded(Fraction(value, step)) * step


@pytest.mark.parametrize("target", TYPES)
def test_conversions_to_integers_round_and_saturate(target):
    generator = random.Random(target)
    values = np.float32([value / 2 ** generator.randint(0, 3) for value in integers(generator, "s64")]) * 3
    for mode, rounded in {"rni": round, "rzi": math.trunc, "rmi": math.floor, "rpi": math.ceil}.items():
        results = simulate(f"cvt.{mode}.{target}.f32 d_{target}, a_f32", values.view(np.uint32).tolist())
        assert [as_number(bits, target) for bits in results] == [
            clamped(rounded(v), target) for v in values.tolist()
        ]
