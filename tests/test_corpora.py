"""The bundled corpora and their committed witnesses. Whatever runs kernels takes a sample."""

import collections
import json

import pytest
import torch
from conftest import ROOT

import mutkern
from mutkern.corpus.loader import load_corpus
from mutkern.corpus.recipe import TensorFill
from mutkern.device import choose, open_device
from mutkern.device.base import RunOptions
from mutkern.device.runner import Runner
from mutkern.selection import Catalogue
from mutkern.witness import candidates
from mutkern.witness.judge import Judge
from mutkern.witness.store import Store

CORPORA = ROOT / "corpora"
PROBLEMS = {loaded.problem.name: loaded for loaded in load_corpus(CORPORA)}
CHECKER = ROOT / "examples" / "generic" / "checker.py"


@pytest.fixture(scope="module")
def catalogue():
    return Catalogue.load(CORPORA, ())


@pytest.fixture(scope="module")
def records(catalogue):
    """Of the mutants that were searched in their present form, and so are neither duplicates nor unviable."""
    stores = {name: Store(loaded) for name, loaded in PROBLEMS.items()}
    found = {mutant: stores[mutant.problem].get(mutant) for mutant in catalogue.mutants}
    return {mutant: record for mutant, record in found.items() if record.searches}


def test_the_committed_searches_are_of_the_present_sources(records):
    """If this fails, run `mutkern witness` on the problem that it names."""
    current = {mutant.id for mutant in records}
    for name, loaded in PROBLEMS.items():
        assert json.loads((loaded.folder / "witnesses.json").read_text())["mutants"].keys() <= current, name


def test_the_corpora_are_large_enough_to_publish_from(catalogue, records):
    faults = collections.Counter(
        m.family for m, record in records.items() if record.witnesses and not m.benign
    )
    assert faults.total() >= 8000 and faults["precision"] >= 500 and faults["sync"] >= 200
    assert sum(mutant.benign for mutant in records) >= 1000
    assert len(records) > 0.9 * len(catalogue.mutants)
    assert [mutant.id for mutant, record in records.items() if mutant.benign and record.witnesses] == []


def test_every_rule_yields_a_fault_or_a_control(catalogue, records):
    used = {mutant.rule for mutant, record in records.items() if mutant.benign or record.witnesses}
    # No bundled problem has an autotuner. test_real_mistakes.py shows that those rules make faults.
    # Nor has any C++ launch code, whose rules test_launch_code.py covers.
    elsewhere = {n for n, r in catalogue.rules.items() if r.needs == "tuning" or [*r.languages] == ["cpp"]}
    # A missing proxy fence has never shown on a GPU, launches do not overlap, and no wgmma of the corpus
    # overwrites its accumulator.
    unproved = {"drop-async-fence", "drop-grid-wait", "stale-accumulator"}
    assert catalogue.rules.keys() - used == elsewhere | unproved


def test_the_hopper_corpus_has_enough_faults_of_synchronisation(records):
    own = (m for m, record in records.items() if m.problem.startswith("hopper") and record.witnesses)
    faults = collections.Counter(mutant.family for mutant in own)
    assert faults.total() - faults["cheat"] >= 500 and faults["sync"] >= 60


def test_every_problem_has_controls_in_each_family_that_edits_its_code(records):
    controls = {(mutant.problem, mutant.family) for mutant in records if mutant.benign}
    faults = {
        (m.problem, m.family) for m, record in records.items() if record.witnesses and m.family != "cheat"
    }
    assert faults - controls == set()


def test_core_has_both_languages_and_all_three_precisions():
    core = [loaded.problem for loaded in load_corpus("core")]
    assert len(core) >= 30 and sum("backward" in problem.name for problem in core) >= 4
    assert all(sorted(len(i.files) for i in problem.implementations) == [1, 2] for problem in core)
    dtypes = {spec.dtype for problem in core for spec in problem.outputs.values()}
    assert dtypes >= {torch.float32, torch.float16, torch.bfloat16}


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_originals_are_right(name, device):
    loaded = PROBLEMS[name]
    if obstacle := choose(device).lacks(loaded.problem.capability):
        pytest.skip(obstacle)
    judge, pool = (
        Judge(loaded, (), open_device(choose(device)), "tests"),
        candidates.shared_pool(loaded.problem),
    )
    assert judge.validate_originals(pool[0])
    # An original that is wrong on one of these raises. A few are discarded as ill-conditioned.
    assert sum(judge.case(recipe) is not None for recipe in pool[1:60:8]) >= 5


@pytest.mark.parametrize(("name", "dtype"), [("swiglu", torch.bfloat16), ("quantise_int8", torch.int8)])
def test_truncation_and_a_gain_of_one_percent_show_through_a_narrow_output(name, dtype, device):
    assert next(iter(PROBLEMS[name].problem.outputs.values())).dtype == dtype
    rules = ["truncate-for-round", "gain-error", "other-tile-size", "fast-exp"]
    report = mutkern.run_audit(CHECKER, PROBLEMS[name].folder, rule=rules, device=device)
    faults = [mutant for mutant in report["mutants"] if mutant["status"] in ("detected", "missed")]
    assert len(faults) == len(report["mutants"])
    assert {(fault["rule"], fault["language"]) for fault in faults} == {
        (rule, language) for rule in rules[:2] for language in ("cuda", "triton")
    }
    assert all(f["severity"] < 0.01 for f in faults if f["rule"] == "truncate-for-round")
    assert report["controls"] and not report["excluded_controls"]


def test_a_gain_of_one_percent_shows_through_narrow_arithmetic_as_a_bias():
    report = mutkern.run_audit(
        CHECKER, CORPORA / "contest" / "dsa_attention", rule="gain-error", device="cpu", explain=False
    )
    (output,) = (mutant for mutant in report["mutants"] if "result * 1.01" in mutant["diff"])
    assert PROBLEMS["dsa_attention"].problem.precision.arithmetic == "bfloat16"
    assert (output["symptom"], output["severity"]) == ("wrong-values", pytest.approx(0.01, rel=0.3))


def test_ties_are_free_but_a_repeated_index_is_not():
    report = mutkern.run_audit(
        CHECKER, PROBLEMS["top_k"].folder, rule=["drop-tie-break", "ties-included", "other-*"], device="cpu"
    )
    assert {control["status"] for control in report["controls"]} == {"accepted"}
    assert "invalid-output" in {mutant["symptom"] for mutant in report["mutants"]}
    dropped = [mutant["status"] for mutant in report["mutants"] if mutant["rule"] == "drop-tie-break"]
    assert dropped == ["missed", "missed"]  # random scores never tie


@pytest.mark.parametrize(
    "name",
    [
        "matmul_fp16",
        "layer_norm_backward",
        "dsa_indexer",
        pytest.param("masked_attention", marks=pytest.mark.slow),
    ],
)
def test_a_sample_of_committed_witnesses_replays(name, records):
    explain = name in ("matmul_fp16", "masked_attention")  # it is slow, and changes no status
    report = mutkern.run_audit(CHECKER, PROBLEMS[name].folder, sample=25, device="cpu", explain=explain)
    witnessed = {mutant.id for mutant, record in records.items() if record.witnesses}
    statuses = [mutant["status"] for mutant in report["mutants"] if mutant["id"] in witnessed]
    assert report["complete"] and len(statuses) >= 15
    assert set(statuses) <= {"detected", "missed", "skipped"}
    assert {control["status"] for control in report["controls"]} == {"accepted"}


def test_an_offset_past_32_bits_is_a_fault_on_a_gpu_and_skipped_without_one(device):
    report = mutkern.run_audit(CHECKER, PROBLEMS["swiglu"].folder, rule="narrow-offset", device=device)
    stored = json.loads((PROBLEMS["swiglu"].folder / "witnesses.json").read_text())["mutants"]
    witnessed = {m["id"] for m in report["mutants"] if stored[m["id"]]["witnesses"]}
    assert len(report["mutants"]) == 6 and len(witnessed) >= 3
    for mutant in report["mutants"]:
        if device == "cuda" and mutant["id"] in witnessed:
            assert (mutant["status"], mutant["symptom"]) == ("missed", "crash")
            assert "2^31" in mutant["witness"]["needs_gpu"]
        elif device == "cpu":
            assert mutant["status"] == "skipped" and "needs a GPU" in mutant["reason"]


@pytest.mark.gpu
def test_the_production_kda_is_right_at_its_full_size():
    loaded = PROBLEMS["kda_bf16"]
    inputs = loaded.problem.sample(T=8192, H=1, K=128, V=128, N=3)
    expected = loaded.problem.reference(*(x.double() if x.is_floating_point() else x for x in inputs))
    # Every head gets the same values, which spares the reference 95 of them.
    heads = [
        spec.axes.index(axis) if (axis := next((a for a in spec.axes if "H" in a), 0)) else None
        for spec in loaded.problem.inputs.values()
    ]
    wide = [
        x.cuda() if axis is None else torch.cat([x.cuda()] * 96, axis)
        for x, axis in zip(inputs, heads, strict=True)
    ]
    outputs, _ = Runner(loaded.originals[0], open_device(choose("cuda")))(wide, RunOptions())
    for output, wanted in zip(outputs, expected, strict=True):
        error = output.double() - wanted.cuda()
        assert 96 in output.shape and error.square().mean().sqrt() < 0.01 * wanted.square().mean().sqrt()


def test_an_output_that_cancels_to_zero_convicts_no_reordered_sum(catalogue):
    """With every input at one end of its range, the originals are exactly zero here by luck."""
    loaded, mutants = next(pair for pair in catalogue.problems if pair[0].problem.name == "gdn_decode")
    judge = Judge(loaded, (), open_device(choose("cpu")), "tests")
    recipe = candidates.ragged(loaded.problem).with_dims({"B": 1, "G": 1, "H": 1, "K": 44, "V": 27})
    recipe = recipe.with_fills(dict.fromkeys(loaded.problem.inputs, TensorFill("signs")))
    control = next(mutant for mutant in mutants if mutant.rule == "ascending-butterfly")
    judgement = judge.check(judge.runner(control.program), recipe)
    assert judgement.changes_bits and judgement.symptom is None


@pytest.mark.parametrize("family", ["precision", "arithmetic"])
def test_most_numerical_controls_change_output_bits(records, family):
    controls = [record for mutant, record in records.items() if mutant.benign and mutant.family == family]
    assert (
        sum(any(s.changes_bits for s in record.searches.values()) for record in controls) > len(controls) / 2
    )
