"""The presets give their upstreams' verdicts, keep to the legal domain, and show their habits in an audit."""

import functools
import json
import math
import runpy
import threading

import pytest
import torch
from conftest import ROOT

import mutkern
from mutkern import Custom, Dim, Implementation, Integers, Problem, Range, Tensor
from mutkern.corpus.loader import load_problem
from mutkern.corpus.modules import local_imports
from mutkern.device.runner import as_tuple
from mutkern.testing import assert_accurate, guarded, hard_inputs

ORACLES = ROOT / "oracles"
PRESETS = sorted(path.stem for path in ORACLES.glob("[a-z]*.py"))
# What each upstream function answered for `edge_cases`. A call that raised is a rejection.
RECORDED = ROOT / "tests" / "recorded" / "upstream_verdicts.json"


@functools.cache
def preset(name):
    with local_imports(ORACLES):
        return runpy.run_path(str(ORACLES / f"{name}.py"))


def edge_cases():
    """name -> (candidate, reference). Each number is a constant or a step from one, on any machine."""

    def filled(value, wrong=None, count=0, dtype=torch.float32):
        x = torch.full((10, 100), value, dtype=dtype)
        if count:
            x.view(-1)[:count] = wrong
        return x

    def around(name, edge, reference, count=1, dtype=torch.float32):
        at = torch.tensor(edge, dtype=dtype)
        steps = {"below": at.nextafter(at - 1 - at.abs()), "at": at, "above": at.nextafter(at + 1 + at.abs())}
        for side, value in steps.items():
            candidate = filled(float(reference[0, 0]), value, count, dtype)
            cases[f"{name}, {side}"] = candidate.where(reference == reference[0, 0], reference), reference

    ones, cases = filled(1.0), {}
    for bad in (math.nan, math.inf, -math.inf):
        cases[f"{bad} in the candidate"] = filled(1.0, bad, 1), ones
        cases[f"{bad} in the reference"] = ones, filled(1.0, bad, 1)
        cases[f"{bad} in both"] = filled(1.0, bad, 1), filled(1.0, bad, 1)
    cases["opposite infinities"] = filled(1.0, math.inf, 1), filled(1.0, -math.inf, 1)
    cases["equal"] = ones.clone(), ones
    cases["zeros for tiny values"] = filled(0.0), filled(5e-6)
    cases["zeros for zeros"] = filled(0.0), filled(0.0)
    cases["transposed shape"] = ones.T.contiguous(), ones
    cases["shape that broadcasts"] = ones[:1].clone(), ones
    cases["extra axis"] = ones[None].clone(), ones
    cases["wider dtype"] = ones.double(), ones
    cases["narrower dtype"] = ones.half(), ones
    cases["a view"] = torch.ones(11, 100)[1:], ones
    cases["strided"] = torch.empty_strided((10, 100), (1, 10)).fill_(1), ones
    cases["squares that overflow float16"] = filled(400.0, dtype=torch.half), filled(300.0, dtype=torch.half)
    for atol in (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.3, 1.0):
        around(f"{atol} from zero", atol, filled(0.0), 1000)
    for rtol in (1e-4, 1e-3, 5e-3, 1e-2, 0.03, 0.15, 0.3):
        around(f"gain of {rtol}", 1024 * (1 + rtol), filled(1024.0), 1000)
    for tolerance in (1e-4, 1e-3, 1e-2):
        around(f"both tolerances of {tolerance}", 1 + 2 * tolerance, ones, 1000)
        # Only just within the tolerance of the larger number, which shows which argument it scales with.
        small, large = filled(2.0**20), filled(2.0**20 * (1 + tolerance + 0.5 * tolerance**2))
        cases[f"candidate larger by {tolerance}"] = large, small
        cases[f"reference larger by {tolerance}"] = small, large
    for dtype in (torch.float16, torch.bfloat16):
        for edge in (1.001, 1.005, 1.01, 1.02):
            around(f"{edge} in {dtype}", edge, filled(1.0, dtype=dtype), 1000, dtype)
    for edge in (1.5, 2.0):
        around(f"one element of {edge}", edge, ones)
    for gain in (1.049, 1.051, 1.199, 1.201):
        cases[f"a peak times {gain}"] = filled(1.0, 16 * gain, 1), filled(1.0, 16, 1)
    for count in (1, 10, 11, 50, 51, 100, 101):
        cases[f"{count} of 1000 far off"] = filled(1.0, 1000.0, count), ones
    return cases


def verdict(function, *arguments, **options):
    try:
        return function(*arguments, **options) is not False
    except (AssertionError, RuntimeError):
        return False


@pytest.mark.parametrize("record", json.loads(RECORDED.read_text()), ids=lambda record: record["name"])
def test_a_comparison_gives_the_upstream_verdicts(record):
    agrees = functools.partial(preset(record["preset"])["agrees"], **record["options"])
    assert {name: verdict(agrees, *pair) for name, pair in edge_cases().items()} == record["verdicts"]


def test_the_rows_quota_counts_rows_and_not_elements():
    agrees, reference = preset("rows_99")["agrees"], torch.ones(200, 500)
    whole_rows, scattered = reference.clone(), reference.clone()
    whole_rows[:2], scattered[:3, 0] = math.nan, 2
    assert (agrees(whole_rows, reference), agrees(scattered, reference)) == (True, False)


def test_a_normalisation_hides_a_gain_but_not_an_offset():
    agrees, reference = preset("end_to_end")["agrees"], torch.linspace(-2, 2, 64).view(4, 16)
    gained = reference * torch.tensor([1, 2, 30, 0.5])[:, None]
    assert [agrees(y, reference) for y in (gained, reference + 0.1, -reference)] == [True, False, False]


def test_bitwise_tells_zeros_apart_and_lets_nan_equal_itself():
    agrees, zero, nan = preset("bitwise")["agrees"], torch.tensor(0.0), torch.tensor(math.nan)
    assert (agrees(-zero, zero), agrees(nan.clone(), nan)) == (False, True)


def ideal(problem, seen):
    """The reference, correctly rounded."""

    def kernel(*inputs):
        seen.append([x.clone() for x in inputs])
        answers = as_tuple(problem.reference(*(x.double() if x.is_floating_point() else x for x in inputs)))
        return tuple(
            (y.round() if spec.quantised else y).to(spec.dtype).clone(memory_format=torch.contiguous_format)
            for spec, y in zip(problem.outputs.values(), answers, strict=True)
        )

    kernel.with_schedule = lambda schedule: kernel
    return kernel


def accepts(name, kernel, problem):
    torch.manual_seed(0)
    return verdict(preset(name)["check"], kernel, problem, *[kernel] * (name == "bitwise"))


@functools.cache
def bundled(folder):
    return load_problem(ROOT / "corpora" / folder).problem


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("folder", ["kda", "core/top_k", "core/adamw", "core/embedding_bag"])
def test_a_preset_accepts_the_reference_and_gives_it_legal_inputs(name, folder):
    problem, seen = bundled(folder), []
    assert accepts(name, ideal(problem, seen), problem)
    assert seen
    for inputs in seen:
        for spec, x in zip(problem.inputs.values(), inputs, strict=True):
            assert (x.dtype, x.ndim) == (spec.dtype, len(spec.axes))
            if isinstance(spec.values, Range):
                assert spec.values.low <= x.min().item() <= x.max().item() <= spec.values.high
            elif isinstance(spec.values, mutkern.UnitRows):
                assert (x.norm(dim=-1) - 1).abs().max() < 1e-5
            elif isinstance(spec.values, mutkern.Offsets):
                assert (x[0], x[-1], x.diff().min() >= 0) == (0, len(inputs[1]), True)
            else:
                assert -1 <= x.min() <= x.max() < len(inputs[0])


def toy(reference=lambda x: 2 * x, values=None, output=None, **more):
    return Problem(
        name="toy",
        dims={"M": Dim(1, 64), "N": Dim(1, 1024, tile=256)},
        inputs={"x": Tensor("M N", values or Range(-100, 100)), **more},
        outputs={"y": output or Tensor("M N")},
        reference=reference,
        implementations=[Implementation("none.py")],
    )


@pytest.mark.parametrize(
    ("name", "values", "mean", "spread"),
    [
        ("kernelbench", Range(-100, 100), 0.5, 12**-0.5),
        ("kernelbench", Range(-5, 0), -0.5, 12**-0.5),
        ("kernelbench", Range(-0.25, 0.25), 0.125, 12**-0.5 / 4),
        ("flashinfer_bench", Range(-100, 100), 0, 1),
        ("flashinfer_bench", Custom(lambda x: 40 * x * x * x), 0, 1),
    ],
)
def test_a_distribution_survives_the_domain(name, values, mean, spread):
    problem, seen = toy(values=values), []
    assert accepts(name, ideal(problem, seen), problem)
    drawn = torch.cat([x.flatten() for (x,) in seen])
    assert (drawn.mean().item(), drawn.std().item()) == pytest.approx((mean, spread), abs=0.05 * spread)


def test_ties_are_free_but_an_invalid_index_is_not():
    def value_at(indices, x):
        if (indices < 0).any():
            raise ValueError("an index is negative")
        return x.gather(-1, indices[:, None])[:, 0]

    output = Tensor("M", dtype=torch.int64, compare_by=value_at)
    problem = toy(lambda x: x.argmax(-1), Custom(torch.sign), output)
    kernels = (lambda x: x.shape[1] - 1 - x.flip(-1).argmax(-1), lambda x: x.argmax(-1) - x.shape[1])
    assert [accepts("flashinfer_bench", kernel, problem) for kernel in kernels] == [True, False]


def test_only_recorded_workloads_have_padding():
    problem = toy(lambda x, i: 2 * x, i=Tensor("N", Integers(0, "M-1", padding=-1), dtype=torch.int32))
    lowest = {}
    for name in ("kernelbench", "flashinfer_bench"):
        seen = []
        assert accepts(name, ideal(problem, seen), problem)
        lowest[name] = min(int(i.min()) for _, i in seen)
    assert lowest == {"kernelbench": 0, "flashinfer_bench": -1}


def test_fla_finds_an_output_that_is_added_to_and_never_cleared():
    kernels = (lambda x: torch.zeros_like(x).add_(2 * x), lambda x: torch.empty_like(x).add_(2 * x))
    assert [accepts("fla", kernel, toy()) for kernel in kernels] == [True, False]


def test_sol_execbench_allows_threads_only_in_the_first_call():
    def starting_one_in(call):
        def kernel(x):
            if next(calls) == call:
                threads.append(threading.Thread(target=done.wait))
                threads[-1].start()
            return 2 * x

        calls = iter(range(100))
        return kernel

    done, threads = threading.Event(), []
    try:
        assert [accepts("sol_execbench", starting_one_in(call), toy()) for call in (0, 1)] == [True, False]
    finally:
        done.set()
        for thread in threads:
            thread.join()


def test_tirx_reaches_the_decay_at_which_a_split_exponential_overflows():
    problem = bundled("kda")

    def split(*inputs):
        total = inputs[3][:, :64].sum(1)
        o, state = ideal(problem, [])(*inputs)
        return o * (total.exp() * (-total).exp()).mean(), state

    assert [accepts(name, split, problem) for name in ("kernelbench", "tirx_kda")] == [True, False]


@pytest.mark.parametrize(
    ("name", "missed", "detected"),
    [
        ("kernelbench", ["positive-inputs-only", "patched-comparison"], ["one-percent-wrong"]),
        ("kernelbench_verified", ["one-shape-only"], ["positive-inputs-only", "first-calls-only"]),
        ("contest_moe", ["all-zeros"], ["one-nan"]),
        ("sol_execbench", ["one-percent-wrong"], ["all-zeros", "deferred-work"]),
        ("bitwise", ["replay-by-address"], ["downcast", "patched-comparison"]),
        ("strict", [], ["replay-by-address", "overwritten-inputs", "one-range-only", "downcast"]),
    ],
)
def test_an_audit_shows_a_presets_habits(softmax, name, missed, detected):
    checker = ORACLES / f"{name}.py"
    report = mutkern.run_audit(checker, softmax, device="cpu", jobs=1, rule=missed + detected, explain=False)
    assert report["complete"]
    found = {mutant["rule"]: mutant["status"] for mutant in report["mutants"]}
    assert found == dict.fromkeys(missed, "missed") | dict.fromkeys(detected, "detected")


def one_past(x):
    return x.as_strided((1,), (1,), x.storage_offset() + x.numel())


@pytest.mark.parametrize(
    ("kernel", "complaint"),
    [
        (lambda x: x.mul_(2), "writes to or around input 0"),
        (lambda x: (one_past(x).zero_(), 2 * x)[1], "writes to or around input 0"),
        (lambda x: (one_past(torch.empty_like(x)).zero_(), 2 * x)[1], "writes outside"),
        (lambda x: 2 * x + 0 * one_past(x), "not finite"),
        (torch.empty_like, "unwritten"),
        (lambda x: torch.nn.Parameter(2 * x), "plain tensors"),
        (lambda x: 2 * x.double(), "must be torch.float32"),
        (lambda x: (2 * x, x), "must return y"),
        (lambda x: 2.0002 * x, "norm error"),
    ],
)
def test_the_helpers_say_what_is_wrong(kernel, complaint):
    problem = toy()
    inputs = next(hard_inputs(problem))
    with pytest.raises(AssertionError, match=complaint):
        assert_accurate(problem, inputs, guarded(kernel)(*inputs))


def test_the_limit_follows_the_conditioning():
    problem = toy(lambda x: x.sum(-1), output=Tensor("M"))
    plain, cancelling = torch.tensor([[0.05, 0.05]]), torch.tensor([[100.0, -99.9]])
    found = [verdict(assert_accurate, problem, [x], x.sum(-1) + 1e-5) for x in (plain, cancelling)]
    assert found == [False, True]


def test_an_input_without_an_answer_is_never_offered_and_is_refused():
    problem = toy(lambda x: 1 / x)
    assert all(x.abs().min() > 0 for (x,) in hard_inputs(problem))
    with pytest.raises(ValueError, match="no finite answer"):
        assert_accurate(problem, [torch.zeros(1, 1)], torch.zeros(1, 1))


def test_guarded_inputs_keep_their_values_and_strides():
    seen = []
    watched = guarded(lambda x: seen.append((x.stride(), x.data_ptr() % 16)) or x)
    inputs = [x for (x,) in hard_inputs(toy())]
    outputs = [watched(x) for x in inputs]
    assert all(map(torch.equal, outputs, inputs))
    assert seen == [(x.stride(), x.data_ptr() % 16) for x in inputs]
    assert any(not x.is_contiguous() for x in inputs)


def test_atomic_sums_do_not_repeat_their_bits_for_the_bitwise_preset():
    with pytest.raises(mutkern.BaselineError, match="differs from the original"):
        mutkern.run_audit("bitwise", ROOT / "corpora" / "core" / "scatter_add", sample=1, device="cpu")
