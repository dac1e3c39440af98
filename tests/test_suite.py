"""mutkern suite, and the checkers that it emits."""

import importlib.util
import inspect
import json
import os
import runpy
import shutil
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch
from conftest import ROOT, edit

import mutkern
from mutkern.audit.coverage import Coverage
from mutkern.corpus.edges import ragged
from mutkern.corpus.loader import load_corpus, load_problem
from mutkern.corpus.modules import execute
from mutkern.corpus.patterns import PATTERNS
from mutkern.corpus.recipe import Recipe, TensorFill
from mutkern.corpus.values import between, integers, offsets
from mutkern.selection import Catalogue
from mutkern.subjects.corpus.coverage import coverage_of
from mutkern.suite.build import is_held_out
from mutkern.suite.cases import from_domain
from mutkern.suite.codegen import case_source
from mutkern.suite.emit import emit_harness
from mutkern.suite.extremes import reach
from mutkern.witness.measure import relative_errors

EXAMPLE = ROOT / "examples" / "softmax"
FEW_RULES = ["split-exp", "short-bound", "contiguous-assumed", "half-exp", "reversed-sum", "one-shape-only"]


def build(corpus, out, **options):
    return mutkern.build_suite(
        corpus, out, **{"device": "cpu", "rule": FEW_RULES, "score": "none", **options}
    )


def statuses(report):
    return {mutant["id"]: mutant["status"] for mutant in (*report["mutants"], *report["controls"])}


@pytest.fixture(scope="module")
def emitted(tmp_path_factory, device):
    out = tmp_path_factory.mktemp("suite")
    return out, mutkern.build_suite(EXAMPLE, out, device=device)


@pytest.fixture(scope="module")
def check(emitted):
    return runpy.run_path(str(emitted[0] / "checker.py"))["check"]


@pytest.mark.parametrize("device", ["cpu"], indirect=True)  # on a GPU, two audits differ by its races
def test_the_scores_are_those_of_an_audit_of_the_emitted_file(emitted, device):
    out, report = emitted
    assert json.loads((out / "suite.json").read_text()) == json.loads(json.dumps(report))
    (suite,) = report["problems"]
    assert report["complete"] and suite["optimal"] and 2 <= len(suite["inputs"]) <= 4
    audit = mutkern.run_audit(out / "checker.py", EXAMPLE, device=device, explain=False)
    assert {control["status"] for control in audit["controls"]} == {"accepted"}
    assert not any(part["outside"] for part in audit["coverage"][0]["tensors"].values())
    missed = {m["id"] for m in audit["mutants"] if m["status"] == "missed"}
    scored = {m.id for m in Catalogue.load(EXAMPLE, ()).select([], []) if m.cheat or is_held_out(m, 0)}
    assert missed & scored == {m["id"] for m in suite["mistakes"]}
    # On the other lines, only the races that need injected delays are outside the kill matrix.
    uncovered = {m["id"] for m in suite["uncovered"]}
    assert uncovered <= missed
    for name in missed - scored - uncovered:
        assert mutkern.show_mutant(name, EXAMPLE)["witnesses"][0]["schedule"] != "ordinary", name
    assert {m["rule"] for m in suite["mistakes"] if m["family"] == "cheat"} == {"decoy-kernel"}
    held_out, hardest = suite["held_out"], suite["hardest"]
    assert held_out["faults"] > hardest["faults"] > 0 and held_out["controls"] > 0
    assert hardest["detected"] / hardest["faults"] <= held_out["detected"] / held_out["faults"] > 0.8
    assert [(entry["file"], entry["faults"] > 20) for entry in suite["left_out"]] == [
        ("block.py", True),
        ("row.py", True),
    ]


def test_nothing_that_is_held_out_has_any_bearing_on_the_checker(softmax, tmp_path):
    build(softmax, tmp_path / "before", score="lines", seed=4)
    data = json.loads((softmax / "witnesses.json").read_text())
    mutants = [m for m in Catalogue.load(softmax, ()).select([], FEW_RULES) if is_held_out(m, 4)]
    assert {m.rule for m in mutants} >= {"split-exp", "reversed-sum"}
    for mutant in mutants:  # as if they had never been found wrong, or to change a bit
        if mutant.id in data["mutants"]:
            data["mutants"][mutant.id] |= {"witnesses": [], "searches": {"cpu": {"tried": 1}}}
    (softmax / "witnesses.json").write_text(json.dumps(data))
    after = build(softmax, tmp_path / "after", score="lines", seed=4)
    assert after["problems"][0]["held_out"]["faults"] == 0
    assert (tmp_path / "after" / "checker.py").read_text() == (tmp_path / "before" / "checker.py").read_text()


def scribbles(x):
    y = x.softmax(-1)
    x[0, 0] += 1
    return y


def overruns(x):
    y = torch.empty(x.shape, device=x.device)
    y.as_strided((y.numel() + 1,), (1,)).zero_()
    return y.copy_(x.softmax(-1))


def skips_zeros(x):
    y, wanted = torch.empty(x.shape, device=x.device), x.softmax(-1)
    y[wanted > 0] = wanted[wanted > 0]
    return y


def replays(x, answers={}):  # noqa: B006
    return answers.setdefault(x.data_ptr(), (x, x.softmax(-1)))[1]


@pytest.mark.parametrize(
    ("kernel", "complaint"),
    [
        (scribbles, "writes to or around x"),
        (overruns, "writes outside its tensors"),
        (skips_zeros, "not finite, or partly unwritten"),
        (replays, "norm error"),
        (lambda x: x.exp() / x.exp().sum(-1, keepdim=True), "not finite"),
        (lambda x: x.softmax(-1).half().float(), "norm error"),
        (lambda x: x.double().softmax(-1), "must be torch.float32"),
        (lambda x: (x.softmax(-1),) * 2, "must return y"),
    ],
)
def test_the_checker_rejects_plain_torch_kernels_that_are_wrong(check, kernel, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check(kernel)


def test_the_checker_accepts_right_ones_and_leaves_the_generator_alone(check):
    state = torch.get_rng_state()
    check(lambda x: x.softmax(-1))
    check(lambda x: torch.empty_like(x).copy_(x.double().log_softmax(-1).exp()))
    assert torch.equal(state, torch.get_rng_state())


def test_the_checker_is_tidy_and_runs_under_pytest_without_mutkern(emitted, write, tmp_path):
    shutil.copy(emitted[0] / "checker.py", tmp_path)
    write("mutkern.py", "raise ImportError")
    write("mine.py", "def right(x): return x.softmax(-1)\ndef wrong(x): return x.softmax(0)")

    def run(*arguments, **environment):
        command = [sys.executable, "-m", *arguments, "checker.py"]
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
        )

    assert "1 passed" in run("pytest", KERNEL="mine:right").stdout
    assert "1 failed" in run("pytest", KERNEL="mine:wrong").stdout
    if importlib.util.find_spec("ruff"):
        for arguments in (("check", "--select=E,F,I,B"), ("format", "--diff")):
            result = run("ruff", *arguments, "--line-length=110")
            assert result.returncode == 0, result.stdout


def test_a_budget_takes_the_most_faults_and_least_time_the_quickest_inputs(softmax, tmp_path):
    fewest, one, quickest = (
        build(softmax, tmp_path / str(i), **options)["problems"][0]
        for i, options in enumerate(({}, {"budget": 1}, {"minimise": "time"}))
    )
    assert (len(one["inputs"]), one["optimal"]) == (1, True) and len(fewest["inputs"]) > 1
    assert one["fitted"]["detected"] >= fewest["inputs"][0]["catches"]
    assert quickest["fitted"] == fewest["fitted"] and not fewest["uncovered"]
    elements = [
        sum(i["recipe"]["dims"]["M"] * i["recipe"]["dims"]["N"] for i in s["inputs"])
        for s in (quickest, fewest)
    ]
    assert elements[0] <= elements[1] and quickest["optimal"]


def test_a_suite_whose_faults_need_fewer_inputs_gets_four_and_reaches_more_extremes(softmax, tmp_path):
    problem = load_problem(softmax).problem
    usual, small = (build(softmax, tmp_path / str(n), budget=n)["problems"][0] for n in (None, 3))
    assert len(usual["inputs"]) == 4 and not usual["uncovered"] and not small["uncovered"]
    more, fewer = ([Recipe(tuple(i["recipe"]["dims"].items())) for i in s["inputs"]] for s in (usual, small))
    assert reach(problem, more) > reach(problem, fewer)


def test_extend_adds_only_what_the_checker_misses(command, softmax, tmp_path):
    options = ("--corpus", softmax, "--device", "cpu", "--score", "none", "--extend", softmax / "checker.py")
    result = command("suite", *options, "--out", "more", "--rule", "split-exp", "--rule", "all-zeros")
    assert result.returncode == 0 and "1 input, proved the best" in result.stdout
    assert "Catches 3 injected faults, such as split-exp." in " ".join(result.stdout.split())
    report = mutkern.run_audit(tmp_path / "more" / "checker.py", softmax, rule="split-exp", device="cpu")
    assert set(statuses(report).values()) == {"detected"}
    result = command("suite", *options, "--out", "more", "--rule", "all-zeros")
    assert "No candidate input adds" in result.stdout and not (tmp_path / "more" / "checker.py").exists()


def test_on_request_the_checker_perturbs_schedules(softmax, tmp_path, device):
    found = []
    for schedules in (False, True):
        build(softmax, tmp_path / "out", rule="all-zeros", schedules=schedules, device=device)
        report = mutkern.run_audit(
            tmp_path / "out" / "checker.py", softmax, family="sync", device=device, explain=False
        )
        assert report["families"]["sync"]["false_kills"] == 0
        found.append(report["families"]["sync"]["detected"])
    assert found[0] < found[1] >= report["families"]["sync"]["faults"] - 2


def test_a_schedule_reaches_triton_kernels_outside_an_audit():
    x, kernel = torch.randn(3, 50), load_corpus(EXAMPLE)[0].originals[1].load()
    torch.testing.assert_close(mutkern.with_schedule(kernel, "reverse")(x), x.softmax(-1))
    with pytest.raises(mutkern.MutkernError, match="no schedule 'odd'"):
        mutkern.with_schedule(kernel, "odd")


def test_a_file_of_the_users_is_never_overwritten(command, softmax):
    before = (softmax / "checker.py").read_text()
    result = command("suite", "--corpus", softmax, "--out", softmax, "--device", "cpu")
    assert result.returncode == 2 and "checker.py: it would be overwritten" in result.stderr
    assert (softmax / "checker.py").read_text() == before


def test_several_problems_get_a_checker_each_and_one_for_audits(tmp_path):
    for name in ("quantise_int8", "top_k"):
        shutil.copytree(ROOT / "corpora" / "core" / name, tmp_path / "corpus" / name)
    report = build(tmp_path / "corpus", tmp_path / "out", rule="partial-output")
    assert [problem["checker"] for problem in report["problems"]] == [
        "quantise_int8/checker.py",
        "top_k/checker.py",
    ]
    audit = mutkern.run_audit(
        tmp_path / "out" / "checker.py", tmp_path / "corpus", rule="partial-output", device="cpu"
    )
    assert list(statuses(audit).values()) == ["detected"] * 2


def harness(folder):
    (loaded,) = load_corpus(folder)
    module = execute(emit_harness(loaded), "<harness>", "harness")
    return (
        loaded.problem,
        module,
        lambda case: eval(case_source(loaded.problem, case, {}).strip(), vars(module)),
    )


@pytest.mark.parametrize(
    "file", sorted((ROOT / "corpora").rglob("problem.py")), ids=lambda file: file.parent.name
)
def test_every_problem_can_be_copied_out_and_its_candidates_are_legal(file):
    problem, module, parse = harness(file.parent)
    plain = ragged(problem)
    patterns = [
        plain.with_fills(dict.fromkeys(problem.inputs, TensorFill(name, axis=1, period=3)))
        for name in PATTERNS
    ]
    coverage = Coverage()
    for case in (*from_domain(problem)[:12], *patterns):
        assert all(problem.dims[n].nearest(size) == size for n, size in case.dims)
        coverage.merge(coverage_of(problem, list(module.make_inputs(parse(case), 0).values())))
    assert {name: reach.outside for name, reach in coverage.tensors.items() if reach.outside} == {}
    inputs = module.widened(module.make_inputs(parse(plain), 0))
    torch.testing.assert_close(
        module.expected(parse(plain), 0), module.as_tuple(problem.reference(*inputs)), equal_nan=True
    )


def test_a_reference_is_copied_with_what_it_uses_even_if_the_names_are_taken(softmax):
    (softmax / "parts.py").write_text(
        "import torch as t\nAXIS = -1\n\ndef unit(x):\n    return t.softmax(x, AXIS)\n"
    )
    edit(softmax / "problem.py", "reference=reference", "reference=lambda x: errors(x)")
    edit(softmax / "problem.py", "def reference(x):", "from parts import unit\n\ndef errors(x):")
    edit(softmax / "problem.py", "torch.softmax(x, dim=-1)", "unit(x)")
    problem, module, parse = harness(softmax)
    case = parse(ragged(problem))
    torch.testing.assert_close(
        module.expected(case, 0)[0], module.make_inputs(case, 0)["x"].double().softmax(-1)
    )

    edit(softmax / "problem.py", "lambda x: errors(x)", "__import__('functools').partial(errors)")
    with pytest.raises(mutkern.MutkernError, match="the reference must be a lambda, or a function defined"):
        harness(softmax)


@pytest.mark.parametrize("function", [relative_errors, between, integers, offsets, *PATTERNS.values()])
def test_the_checker_holds_the_source_that_mutkern_itself_runs(function):
    assert inspect.getsource(function) in emit_harness(load_corpus(EXAMPLE)[0])


@pytest.mark.parametrize("pattern", PATTERNS)
def test_with_the_same_random_numbers_a_checker_draws_the_values_of_a_recipe(pattern):
    problem, module, parse = harness(EXAMPLE)
    fill = TensorFill(pattern, 0.7, axis=1, period=5, phase=2, dither=True)
    recipe = ragged(problem).with_fills({"x": fill})
    generator = np.random.default_rng([recipe.seed, zlib.crc32(b"x")])
    (wanted,) = recipe.build(problem)
    sampler = module.Sampler(wanted.shape, lambda shape: torch.from_numpy(generator.random(shape)))
    assert torch.equal(module.between(-200, 200)(parse(recipe).values["x"](sampler)).float(), wanted)
