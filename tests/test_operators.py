"""Operators with choices, updated inputs, empty sizes, infinities and state."""

import json
import math
import runpy
import shutil
import sys
from dataclasses import replace

import pytest
import torch
from conftest import ROOT, edit

import mutkern
from mutkern.audit.coverage import Coverage
from mutkern.corpus.loader import load_problem
from mutkern.corpus.recipe import Recipe
from mutkern.subjects.corpus.coverage import coverage_of
from mutkern.testing import assert_accurate, each_form, guarded, hard_inputs
from mutkern.witness.candidates import sequences, shared_pool, vary
from mutkern.witness.neighbours import realigned, redrawn
from mutkern.witness.observe import changed_inputs

EVERYTHING = load_problem(ROOT / "tests" / "operators" / "everything")
# Each of these rules makes one fault in it, which only that kind of input shows.
FAULTS = {
    "own-diagonal-twice": ("argument", "mode", "Mode.SYMMETRIC"),
    "own-dtype-assumed": ("dtype", "a.dtype", "torch.bfloat16"),
    "own-nan-ignored": ("argument", "floor", "given"),
    "own-set-for-add": ("history", None, 1),
    "own-stale-entry": ("history", None, 15),
}


@pytest.fixture
def operator(tmp_path):
    return lambda name: shutil.copytree(ROOT / "tests" / "operators" / name, tmp_path / name)


def audit(folder, rule, checker=None):
    rules = [folder / "rules"] * (folder / "rules").exists()
    return mutkern.run_audit(
        checker or folder / "checker.py", folder, rule=rule, rules=rules, device="cpu", jobs=1
    )


@pytest.mark.parametrize(
    ("name", "rule", "misses", "cause", "words"),
    [
        ("state-cache", "own-*", 1, "values", "every fourth element of slots set to -1"),
        (
            "minus-infinity",
            "drop-zero-guard",
            2,
            "values",
            "every fourth element of b_lse set to -inf",
        ),
        ("legal-nan", "own-*", 1, "values", "set to NaN"),
        ("empty-batch", "own-*", 1, "shape", "with T=0."),
        ("index-dtype", "own-*", 1, "dtype", "indices.dtype=torch.int64"),
        ("autotune-reset", "own-*", 1, "unchecked-output", "every output of every call"),
    ],
)
def test_a_miss_gets_its_cause_and_remedy(operator, name, rule, misses, cause, words):
    report = audit(operator(name), rule)
    assert [(mutant["status"], mutant["cause"]) for mutant in report["mutants"]] == [
        ("missed", cause)
    ] * misses
    (finding,) = report["findings"]
    assert words in finding["remedy"]
    assert not any(tensor["outside"] for tensor in report["coverage"][0]["tensors"].values())


def test_a_checker_may_pass_keywords_none_and_two_dtypes_to_a_kernel_that_works_in_place(operator):
    report = audit(operator("in-place-optional"), ["floor-tiles", "all-zeros", "decoy-kernel"])
    assert {mutant["rule"]: (mutant["status"], mutant["cause"]) for mutant in report["mutants"]} == {
        "floor-tiles": ("missed", "shape"),
        "all-zeros": ("detected", None),
        "decoy-kernel": ("missed", "unchecked-output"),
    }
    choices = report["coverage"][0]["choices"]
    assert choices.keys() == {"bias", "relu", "dtype"}
    assert all(choice["reached"] == sorted(choice["legal"]) for choice in choices.values())


def test_each_kind_of_declaration_gives_a_witness_and_a_cause(operator):
    report = audit(operator("everything"), list(FAULTS))
    causes = {
        m["rule"]: (m["cause"], m["explanation"]["subject"], m["explanation"]["needs"])
        for m in report["mutants"]
    }
    assert causes == FAULTS
    witnesses = {mutant["rule"]: mutant["witness"] for mutant in report["mutants"]}
    assert witnesses["own-set-for-add"]["history"] == "continued"
    assert witnesses["own-stale-entry"]["history"] == "reconfigured"
    assert witnesses["own-nan-ignored"]["tensors"]["floor"]["non_finite"] == "nan"


@pytest.mark.slow
def test_an_emitted_suite_and_the_strict_preset_detect_each_of_those_faults(operator, tmp_path):
    folder = operator("everything")
    options = {"rule": list(FAULTS), "rules": folder / "rules", "device": "cpu"}
    mutkern.build_suite(folder, tmp_path / "suite", score="none", **options)
    runpy.run_path(str(tmp_path / "suite" / "checker.py"))["check"](EVERYTHING.originals[0].load(), "cpu")
    for checker in (tmp_path / "suite" / "checker.py", "strict"):
        assert [m["status"] for m in audit(folder, list(FAULTS), checker)["mutants"]] == ["detected"] * 5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["everything", "in-place-optional", "minus-infinity", "empty-batch"])
def test_the_presets_accept_the_original_and_reject_zeros(operator, name):
    presets = ["kernelbench", "flashinfer_bench", "gpu_mode", "sol_execbench", "fla", "rows_99", "bitwise"]
    folder = operator(name)
    for preset in presets:
        report = audit(folder, "all-zeros", preset)
        assert [entry["status"] for entry in (*report["originals"], *report["mutants"])] == [
            "accepted",
            "detected",
        ]


@pytest.mark.slow
def test_a_command_that_never_passes_padding_gets_that_cause(operator):
    folder = operator("state-cache")
    (folder / "run.py").write_text(
        "import runpy, sys\nfrom checker import check\nfrom problem import problem\n"
        "check(runpy.run_path(sys.argv[1])['kernel'], problem)\n"
    )
    report = audit(folder, "own-*", mutkern.Command(f"{sys.executable} {folder / 'run.py'} {{solution}}"))
    assert [(m["cause"], m["explanation"]["needs"]) for m in report["mutants"]] == [("values", "-1")]


def test_every_input_of_the_search_is_legal_and_survives_storage():
    problem, seen = EVERYTHING.problem, Coverage()
    recipes = [*sequences(problem), *shared_pool(problem)]
    for step in range(60):
        recipes.append(vary(problem, recipes[-1], str(step)))
    recipes += [near for r in recipes[::40] for near in redrawn(problem, r, 6) + realigned(problem, r)]
    for recipe in recipes:
        assert recipe.is_legal(problem)
        assert Recipe.from_json(json.loads(json.dumps(recipe.to_json()))) == replace(recipe, cut=("", 0))
        a, *_ = tensors = recipe.build(problem)
        assert not a.triu(1).any() and a.diagonal().min() >= 1
        seen.merge(coverage_of(problem.form(recipe.choices), tensors))
    assert {recipe.choices for recipe in recipes} == set(problem.combinations)
    assert seen.tensors["floor"].special == ("-inf", "nan") and seen.tensors["steps"].high == 4
    assert 0 in seen.sizes["M"] and not seen.outside and not any(x.outside for x in seen.tensors.values())


def test_coverage_notices_a_broken_relation_structure_or_value():
    form = EVERYTHING.problem.form()
    tensors = [
        torch.ones(2, 2),
        torch.ones(3, 2),
        torch.full((2,), math.inf),
        torch.zeros(2, dtype=torch.int32),
    ]
    seen = coverage_of(form, tensors)
    assert seen.outside.startswith("M=3, N=2")
    assert [name for name, reach in seen.tensors.items() if reach.outside] == ["a", "floor"]


def test_the_public_helpers_accept_a_right_kernel_and_reject_one_that_does_not_update():
    problem, kernel = EVERYTHING.problem, EVERYTHING.originals[0].load()
    watched = guarded(kernel, problem)
    for inputs in hard_inputs(problem):
        assert_accurate(problem, inputs, watched(*inputs))

    def on_a_copy(a, x, floor, steps, **arguments):
        return kernel(a, x, floor=floor, steps=steps.clone(), **arguments)

    inputs = problem.sample(N=4, floor=None, a=torch.bfloat16, return_least=False)
    assert (inputs[1].dtype, inputs[2], inputs[-1]) == (torch.bfloat16, None, False)
    with pytest.raises(AssertionError, match="steps of shape"):
        assert_accurate(problem, inputs, guarded(on_a_copy, problem)(*inputs))
    forms = list(each_form(kernel, problem))
    assert len(forms) == 16
    for function, form in forms:
        assert_accurate(form, tensors := form.sample(), function(*tensors))


def test_updating_two_views_of_one_tensor_changes_no_other_input():
    cache = torch.zeros(3, 4)
    after = {"k": cache[0], "v": cache[1], "x": torch.zeros(2)}
    before = {"k": cache.clone()[0], "v": cache.clone()[1], "x": torch.zeros(2)}
    cache[:2] = 1
    assert changed_inputs(after, before, ["k", "v"]) == []
    cache[2, 0] = 1
    assert changed_inputs(after, before, ["k", "v"]) == ["k", "v"]


def test_the_search_says_how_many_inputs_it_discarded(operator, cli):
    folder = operator("everything")
    edit(
        folder / "problem.py",
        "    return y, steps",
        "    y = y if len(x) > 1 else y + math.inf\n    return y, steps",
    )
    rules = ["--rules", folder / "rules", "--rule", "own-upper-ignored"]
    printed = cli("witness", "--corpus", folder, *rules, "--budget", 40, "--device", "cpu", "-j", 1).stdout
    (record,) = json.loads((folder / "witnesses.json").read_text())["mutants"].values()
    assert not record["witnesses"] and 0 < (discarded := record["searches"]["cpu"]["discarded"]) < 40
    assert f"tried 40 inputs, and discarded {discarded}," in printed


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('updates="steps"', 'updates="x"', "updates must name an input of the same shape"),
        ('3), dtype_of="a"', '3), dtype_of="floor"', "x: dtype_of must name"),
        ('when="return_least"', 'when="x"', "when must name an argument"),
        ("lambda M, N, mode:", "lambda M, N, mode, K:", "where must be a function whose parameters"),
        (
            "mode, return_least):",
            "mode):",
            "reference must be a function of a, x, floor, steps, mode, return",
        ),
        ("(True, False)", "True", "the argument return_least needs a tuple"),
        ("(True, False)", "range(99)", "the choices have 792 combinations"),
        ("(math.nan,)", "(0.0,)", "non_finite takes"),
        ("dtype=torch.int32", "dtype=torch.int32, non_finite=[math.inf]", "torch.int32 cannot hold inf"),
        ("dtypes=", "dtype=", "For a choice, use dtypes="),
        ('Tensor("1",', 'Tensor("1", optional=True,', "least: only an input takes optional"),
    ],
)
def test_a_malformed_declaration_is_named(operator, old, new, complaint):
    edit((folder := operator("everything")) / "problem.py", old, new)
    with pytest.raises(mutkern.MutkernError, match=complaint):
        load_problem(folder)


@pytest.mark.slow
def test_a_librarys_kernel_gets_none_and_keywords_and_updates_the_callers_tensor(operator):
    folder = operator("in-place-optional")
    (folder / "launch_code.py").write_text("from op import kernel\n")
    edit(folder / "problem.py", '("op.py")', '("launch_code.py", "op.py")')
    report = audit(folder, ["floor-tiles", "all-zeros"])
    assert [mutant["status"] for mutant in report["mutants"]] == ["missed", "detected"]


def test_a_dimension_of_an_absent_input_does_not_break_a_relation():
    inputs = {
        "x": mutkern.Tensor("N", mutkern.Range(0, 1)),
        "y": mutkern.Tensor("M", mutkern.Range(0, 1), optional=True),
    }
    problem = mutkern.Problem(
        name="p",
        dims={"N": mutkern.Dim(1, 99), "M": mutkern.Dim(1, 99)},
        where=lambda N, M: M > N,
        inputs=inputs,
        outputs={"z": mutkern.Tensor("N")},
        reference=lambda x, y: x,
        implementations=[mutkern.Implementation("k.py")],
    )
    assert coverage_of(problem.form((("y", "None"),)), [torch.ones(40)]).outside == ""
    assert coverage_of(problem, [torch.ones(40), torch.ones(2)]).outside == "N=40, M=2, y=given"


@pytest.mark.slow
def test_without_a_reference_the_original_answers_in_each_form(operator):
    edit((folder := operator("everything")) / "problem.py", "reference=reference", "reference=None")
    report = audit(folder, list(FAULTS), "strict")
    assert [mutant["status"] for mutant in report["mutants"]] == ["detected"] * 5


@pytest.mark.slow
def test_compare_by_gets_the_arguments_too(operator):
    scaled = "compare_by=lambda y, x, bias, alpha, relu, dtype: y.double() * (1 + relu)"
    edit((folder := operator("in-place-optional")) / "problem.py", 'updates="x"', f'updates="x", {scaled}')
    edit(folder / "problem.py", "(torch.float32, torch.float16)", "(torch.float32,)")
    report = audit(folder, ["floor-tiles", "all-zeros"], "strict")
    assert [mutant["status"] for mutant in report["mutants"]] == ["detected"] * 2
