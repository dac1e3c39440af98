"""Declaring problems, and the inputs made for them."""

import hashlib
import json

import pytest
import torch
from conftest import edit

import mutkern
from mutkern import Custom, Dim, Implementation, Integers, Offsets, Problem, Range, Tensor
from mutkern.corpus.edges import ragged
from mutkern.corpus.layouts import LAYOUTS
from mutkern.corpus.loader import load_corpus
from mutkern.corpus.patterns import PATTERNS
from mutkern.corpus.recipe import Recipe, TensorFill
from mutkern.witness.candidates import long_inputs, shared_pool, vary
from mutkern.witness.neighbours import realigned, redrawn
from mutkern.words import VALUES

KDA = load_corpus("kda")[0].problem
AWKWARD = Problem(
    name="awkward",
    dims={"N": Dim(8, 400, tile=20, multiple_of=8)},
    inputs={
        "narrow": Tensor("N 3", Range(0.1, 0.3), dtype=torch.bfloat16),
        "negative": Tensor("N", Range(-7, -2), dtype=torch.int32, contiguous=True),
        "scalar": Tensor("", Range(-1e-3, 1e30)),
    },
    outputs={"y": Tensor("N")},
    reference=lambda narrow, negative, scalar: negative,
    implementations=[Implementation("k.py")],
)


@pytest.mark.parametrize("problem", [KDA, AWKWARD], ids=lambda problem: problem.name)
def test_every_input_that_the_search_makes_is_legal(problem):
    recipes = shared_pool(problem)
    for step in range(300):
        recipes.append(vary(problem, recipes[-1], str(step)))
    recipes += [
        near for centre in recipes[::10] for near in redrawn(problem, centre, 7) + realigned(problem, centre)
    ]
    for recipe in recipes:
        dims = dict(recipe.dims)
        assert all(
            d.low <= dims[n] <= d.high and dims[n] % d.multiple_of == 0 for n, d in problem.dims.items()
        )
        assert Recipe.from_json(recipe.to_json()) == recipe or recipe.cut[1]
        for tensor, spec in zip(recipe.build(problem, gaps=0xFF), problem.inputs.values(), strict=True):
            assert (tensor.shape, tensor.dtype) == (spec.sizes(dims), spec.dtype)
            assert tensor.is_contiguous() or not spec.contiguous
            if isinstance(spec.values, Range):
                assert spec.values.low <= float(tensor.min()) <= float(tensor.max()) <= spec.values.high
            else:
                assert float((tensor.double().norm(dim=-1) - 1).abs().max()) < 2**-23


def test_indices_offsets_and_derived_sizes_are_always_legal():
    problem = Problem(
        name="indexed",
        dims={"N": Dim(1, 99, tile=8), "P": Dim(1, 9), "B": Dim(1, 5)},
        inputs={
            "pages": Tensor("B P", Integers(0, "B*P+N-2", distinct=True), dtype=torch.int32),
            "labels": Tensor("cdiv(N,2)", Integers(1, "P", padding=-100), dtype=torch.int64),
            "starts": Tensor("B+1", Offsets("N"), dtype=torch.int32),
            "bytes": Tensor("2*N", Range(-300, 17.5), dtype=torch.float8_e4m3fn),
            "squares": Tensor("N", Custom(lambda amplitudes: amplitudes * amplitudes)),
        },
        outputs={"y": Tensor("N")},
        reference=lambda *inputs: inputs[-1],
        implementations=[Implementation("k.py")],
    )
    recipes, labels_seen, bytes_seen = shared_pool(problem), set(), set()
    for step in range(200):
        recipes.append(vary(problem, recipes[-1], str(step)))
    for recipe in recipes + [near for centre in recipes[::9] for near in realigned(problem, centre)]:
        B, N, P = (size for _, size in recipe.dims)
        pages, labels, starts, small, squares = recipe.build(problem)
        assert all(
            len(set(row)) == P and 0 <= min(row) <= max(row) <= B * P + N - 2 for row in pages.tolist()
        )
        assert len(labels) == (N + 1) // 2 and set(labels.tolist()) <= {-100, *range(1, P + 1)}
        assert (starts[0], starts[-1], starts.tolist()) == (0, N, sorted(starts.tolist()))
        assert 0 <= squares.min() <= squares.max() <= 1
        labels_seen |= set(labels.tolist())
        bytes_seen |= set(small.float().tolist())
    assert labels_seen >= {-100, 1, 2, 9}
    assert (min(bytes_seen), max(bytes_seen)) == (-288, 16)


def test_the_pool_reaches_the_ends_of_every_dimension_and_range():
    pool = shared_pool(KDA)
    for name, dim in KDA.dims.items():
        edges = {dim.tile - 1, dim.tile, dim.tile + 1} if dim.tile else set()
        assert {dim.low, dim.high, *edges} <= {dict(recipe.dims)[name] for recipe in pool}
    gates = [recipe.build(KDA)[3] for recipe in pool]
    assert any((g == -5).all() for g in gates) and any((g == 0).all() for g in gates)
    assert len({g.stride() for g in gates if g.shape == gates[0].shape}) >= len(LAYOUTS) - 1


def test_recipes_give_the_same_tensors_on_every_machine():
    """Stored witnesses depend on this digest. If it changes, the code is wrong, not the test."""
    digest = hashlib.sha256()
    for problem in (KDA, AWKWARD):
        for i, pattern in enumerate(PATTERNS):
            fill = TensorFill(pattern, 0.7, axis=1, period=5, phase=2, layout=LAYOUTS[i % 7])
            for tensor in ragged(problem).with_fills(dict.fromkeys(problem.inputs, fill)).build(problem):
                digest.update(str(tensor.stride()).encode() + tensor.double().contiguous().numpy().tobytes())
    assert digest.hexdigest()[:16] == "c813086b66a07865"


def test_the_search_tries_the_inputs_that_the_stored_searches_tried():
    """witnesses.json records how many inputs were tried, so their order must not change."""
    recipes = [*shared_pool(KDA), *shared_pool(AWKWARD), *long_inputs(KDA, 4)]
    recipes += [vary(KDA, recipe, str(step)) for step, recipe in enumerate(shared_pool(KDA))]
    text = json.dumps([recipe.to_json() for recipe in recipes], sort_keys=True)
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "5ea0bfd93c0dc795"


def test_every_pattern_has_a_description():
    assert VALUES.keys() == PATTERNS.keys()


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_does_not_depend_on_torchs_default_device_or_generator(pattern):
    recipe = ragged(AWKWARD).with_fills(dict.fromkeys(AWKWARD.inputs, TensorFill(pattern, period=3)))
    usual, state = recipe.build(AWKWARD), torch.get_rng_state()
    with torch.device("meta"):
        assert all(map(torch.equal, recipe.build(AWKWARD), usual))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("fill", [{"pattern": "mixed"}, {"layout": "scattered"}])
def test_a_stored_recipe_needs_a_known_pattern_and_layout(fill):
    with pytest.raises(ValueError, match="unknown pattern or layout"):
        Recipe.from_json(ragged(KDA).to_json() | {"tensors": {"q": fill}})


def test_a_realigned_input_keeps_the_values_at_its_end():
    recipe = ragged(KDA)
    g = recipe.build(KDA)[3]
    shorter = [near.build(KDA)[3] for near in realigned(KDA, recipe) if near.cut[0] == "T"]
    assert [near.shape[1] for near in shorter] == [13, 21, 29, 37, 45, 53, 61]
    assert all(torch.equal(near, g[:, -near.shape[1] :]) for near in shorter)


def test_sample_gives_legal_inputs_of_the_sizes_asked_for():
    q, *_, state = KDA.sample(seed=1, B=1, T=5, K=16)
    assert (q.shape, state.shape) == ((1, 5, 3, 16), (1, 3, 16, 43))
    assert not torch.equal(q, KDA.sample(seed=2, B=1, T=5, K=16)[0])
    with pytest.raises(mutkern.MutkernError, match="outside the legal domain"):
        KDA.sample(K=8)


@pytest.mark.parametrize(
    ("file", "old", "new", "complaint"),
    [
        ("problem.py", "import torch", "import torch(", "problem.py:3: syntax error"),
        ("problem.py", "import torch", "import tourch", "problem.py:3: ModuleNotFoundError"),
        ("problem.py", "problem = ", "task = ", "problem.py: it must define `problem = Problem(...)`"),
        ("problem.py", "Dim(1, 64)", "Dim(64, 1)", "problem.py:14: Dim(low=64, high=1"),
        ("problem.py", "Dim(1, 64)", "(1, 64)", "dims must be a dict from names to Dim"),
        ("problem.py", "Range(-200, 200)", "Range(0, float('inf'))", "needs finite numbers"),
        ("problem.py", ", Range(-200, 200)", "", "the input x needs legal values"),
        ("problem.py", 'Tensor("M N")', 'Tensor("M K")', "the shape of y uses K"),
        ("problem.py", 'Tensor("M N")', 'Tensor("M N/2")', "'N/2' is not a size"),
        ("problem.py", 'Tensor("M N")', 'Tensor("M N", quantised=True)', "need an integer dtype"),
        ("problem.py", "reference(x)", "reference(x, dim)", "reference must be a function of x"),
        ("problem.py", "    reference=reference,\n", "", "'reference'"),
        ("problem.py", '"block.cu"', '"blok.cu"', "blok.cu: No such file"),
        ("problem.py", '"block.py", "block.cu"', '"block.cu"', "a .py file, then the files that it uses"),
        ("problem.py", '"THREADS"', '"THREDS"', "problem.py: THREDS is tunable, but"),
        ("row.py", "def kernel(x):", "def kernel(x)", "row.py:15: syntax error"),
    ],
)
def test_a_malformed_problem_is_named_with_its_cause(softmax, file, old, new, complaint):
    edit(softmax / file, old, new)
    with pytest.raises(mutkern.MutkernError) as caught:
        mutkern.list_mutants(softmax)
    assert complaint in str(caught.value)
    assert str(softmax) in str(caught.value)


@pytest.mark.parametrize(
    ("file", "old", "new", "complaint"),
    [
        (
            "block.cu",
            "/ total",
            "/ total * 1.001f",
            "block.py: this implementation disagrees with the reference",
        ),
        ("block.cu", "y[i] =", "if (i) y[i] =", "elements of y still hold poison"),
        ("block.cu", "float own", "flaot own", 'block.cu(16): error: identifier "flaot" is undefined'),
        (
            "block.cu",
            "  float top",
            '  asm volatile("brkpt;");\n  float top',
            "support the instruction brkpt",
        ),
        ("block.py", "x, y, x.shape[-1]", "x, y", "softmax<128> takes 3 arguments, but got 2"),
        ("block.py", '"block.cu"', '"other.cu"', "other.cu is not among this implementation's files"),
        ("row.py", "def kernel", "def run", "must define a function named `kernel`"),
        ("row.py", "tl.exp(", "tl.expp(", "expp"),
        ("problem.py", "x, dim=-1", "x.float(), dim=-1", "the reference must compute in float64"),
        ("problem.py", "x, dim=-1", "x.T, dim=-1", "the reference's y has shape"),
        ("problem.py", "x, dim=-1", "x, dim=7", "problem.py:9: IndexError"),
    ],
)
def test_an_original_that_fails_or_disagrees_with_its_reference_is_named(softmax, file, old, new, complaint):
    edit(softmax / file, old, new)
    with pytest.raises(mutkern.MutkernError) as caught:
        mutkern.run_audit(softmax / "checker.py", softmax, rule="split-exp", device="cpu")
    assert complaint in str(caught.value)


def test_an_original_that_is_wrong_only_on_rare_inputs_stops_the_search(softmax):
    edit(softmax / "block.cu", "-3.0e38f", "0.0f")
    with pytest.raises(mutkern.MutkernError, match=r"block\.py: this implementation disagrees .* is legal"):
        mutkern.find_witnesses(softmax, rule="cleared-output", device="cpu")
