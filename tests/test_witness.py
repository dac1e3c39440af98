"""The search, the judge, and the stored recipes."""

import json
from unittest import mock

import pytest
from conftest import edit

import mutkern
from mutkern.device.simulator.machine import Simulator
from mutkern.selection import Catalogue
from mutkern.witness.candidates import shared_pool
from mutkern.witness.judge import Judge
from mutkern.witness.search import Budget, Search, search


def stored(corpus):
    return json.loads((corpus / "witnesses.json").read_text())


def find(corpus, **options):
    """The entries, and how many mutants were searched for."""
    totals = {}
    options = {
        "device": "cpu",
        "progress": lambda stage, done, total: totals.update({stage: total}),
        **options,
    }
    return mutkern.find_witnesses(corpus, **options)["mutants"], totals.get("Searching for witnesses", 0)


@pytest.fixture
def quotient(write_rule):
    """Adds a rule that rewrites the last line of the example's CUDA kernel."""

    def quotient(name, replacement, head=""):
        example = ["y[i] = a / b;", replacement.replace("$A", "a").replace("$B", "b").replace("$I", "i")]
        return write_rule(f"arithmetic/{name}", "y[$I] = $A / $B;", replacement, example, head=head)

    return quotient


def test_split_exp_gets_a_witness_in_both_languages(softmax, device):
    (softmax / "witnesses.json").unlink()
    entries, searched = find(softmax, rule="split-exp", device=device)
    assert searched == 3
    assert {(e["language"], e["status"]) for e in entries} == {("cuda", "fault"), ("triton", "fault")}
    assert all(entry["severity"] > 1e-2 for entry in entries)


def test_every_kind_of_mutant_gets_its_status(softmax, quotient):
    cases = {
        "b-same": ("y[$I + 0] = $A / $B;", ("equivalent", None)),
        "c-gain": ("y[$I] = $A / $B * 1.0001f;", ("fault", "wrong-values")),
        "d-gain-again": ("y[$I] = 1.0001f * ($A / $B);", ("duplicate", None)),
        "e-typo": ("y[$I] = $A / oops;", ("unviable", None)),
        "f-rounding": ("y[$I] = $A * (1 / $B);", ("undecided", None)),
        "g-harmless-read": ("y[$I] = fminf($A / $B, 2 + fabsf(x[$I + 1]));", ("latent", None)),
        "h-overrun": ("y[$I] = y[$I + n * gridDim.x] = $A / $B;", ("fault", "stray-write")),
        "i-clobber": ("y[$I] = ((float*)x)[$I] = $A / $B;", ("fault", "changed-input")),
        "j-skip": ("if (n != 1) y[$I] = $A / $B;", ("fault", "unwritten")),
        "k-wild": ("y[$I * 9999999] = $A / $B;", ("fault", "crash")),
        "l-spin": ("while (n) ((volatile float*)y)[$I] = $A / $B;", ("fault", "hang")),
        "m-unknown": ("y[$I] = $A / $B + (malloc(4) == y);", ("error", None)),
    }
    for name, (replacement, _) in cases.items():
        folder = quotient(name, replacement)
    entries, _ = find(softmax, rules=folder, rule=list(cases), budget=60)
    assert {e["rule"]: (e["status"], e["symptom"]) for e in entries} == {n: c[1] for n, c in cases.items()}
    gain = next(entry for entry in entries if entry["rule"] == "c-gain")
    assert gain["severity"] == pytest.approx(1e-4, rel=0.1)


def test_launch_code_is_unviable_only_if_it_can_never_be_called(softmax, write_rule):
    for name, size in {
        "never": "$X.shape[-1] / 1",
        "when-even": "$X.shape[-1] // (1 - $X.shape[-1] % 2)",
    }.items():
        example = ["x.shape[-1]", size.replace("$X", "x")]
        folder = write_rule(f"boundary/{name}", "$X.shape[-1]", size, example, language="python")
    entries, _ = find(softmax, rules=folder, rule=["never", "when-even"])
    found = {e["rule"]: (e["status"], e["symptom"]) for e in entries if e["file"] == "block.py"}
    assert found == {"never": ("unviable", None), "when-even": ("fault", "exception")}


def test_a_local_header_is_compiled_and_mutated(softmax):
    (softmax / "weight.cuh").write_text(
        "#pragma once\n__device__ float weight(float x, float top) { return expf(x - top); }"
    )
    edit(softmax / "block.cu", "// One", '#include "weight.cuh"\n// One')
    edit(softmax / "block.cu", "expf(x[i] - top)", "weight(x[i], top)")
    edit(softmax / "problem.py", '"block.cu"', '"block.cu", "weight.cuh"')
    entries, _ = find(softmax, rule="split-exp")
    assert {(e["file"], e["status"]) for e in entries} == {
        (f, "fault") for f in ("weight.cuh", "block.cu", "row.py")
    }


def test_code_is_compared_in_every_specialisation(softmax, write):
    text = """
        summary = "Right only for tiles of 256 or more."
        [[triton]]
        pattern = "$A / $B"
        replace = "$A / $B if BLOCK >= 256 else $A"
        example = ["c = a / b", "c = a / b if BLOCK >= 256 else a"]
    """
    folder = write("rules/boundary/big-tiles.toml", text).parents[1]
    (entry,), _ = find(softmax, rules=folder, rule="big-tiles")
    assert entry["status"] == "fault"
    assert entry["witness"]["dims"]["N"] <= 128


def test_the_climb_finds_what_the_pool_misses(softmax, quotient):
    folder = quotient("rare", "y[$I] = $A / $B * (gridDim.x > 2 && n > 260 && n < 380 ? 2 : 1);")
    (entry,), _ = find(softmax, rules=folder, rule="rare", budget=60)
    assert (entry["status"], entry["inputs_tried"]) == ("undecided", 60)
    (entry,), _ = find(softmax, rules=folder, rule="rare", budget=2000)
    assert entry["status"] == "fault"
    assert 260 < entry["witness"]["dims"]["N"] < 380


def test_a_resumed_search_equals_an_unbroken_one(softmax):
    (softmax / "witnesses.json").unlink()
    assert find(softmax, rule="reversed-sum", budget=90)[1] == 1
    unbroken = stored(softmax)
    (softmax / "witnesses.json").unlink()
    for budget in (10, 70, 90):
        find(softmax, rule="reversed-sum", budget=budget)
    assert stored(softmax) == unbroken
    assert find(softmax, rule="reversed-sum", budget=90)[1] == 0


def test_on_a_gpu_the_climb_tries_delays_but_does_not_keep_them(softmax):
    ((loaded, mutants),) = Catalogue.load(softmax, ()).problems
    control = next(mutant for mutant in mutants if mutant.rule == "double-barrier")

    def share_delayed(is_simulated):
        device = Simulator(89)
        device.is_simulated = is_simulated
        judge = Judge(loaded, (), device, "")
        with mock.patch.object(judge, "check", wraps=judge.check) as check:
            search(judge, judge.runner(control.program), Search(), Budget(200, 200))
        climb = [call.args[1] for call in check.call_args_list[len(shared_pool(loaded.problem)) :]]
        return sum(recipe.schedule != "ordinary" for recipe in climb) / len(climb)

    assert 0 < share_delayed(False) < share_delayed(True) / 2


def test_an_interrupted_search_keeps_what_it_finished(softmax):
    def interrupt(stage, done, total):
        if stage == "Searching for witnesses" and done == 3:
            raise KeyboardInterrupt

    (softmax / "witnesses.json").unlink()
    with pytest.raises(KeyboardInterrupt):
        find(softmax, rule="short-bound", progress=interrupt)
    entries, searched = find(softmax, rule="short-bound")
    assert searched == len(entries) - 3
    assert len(stored(softmax)["mutants"]) == len(entries)


def test_only_what_changed_is_searched_again(softmax):
    options = {"rule": ["cleared-output", "split-exp"]}
    assert find(softmax, **options)[1] == 0
    edit(softmax / "row.py", "import torch", "import torch  # edited")
    entries, searched = find(softmax, **options)
    # Old witnesses still convict the faults. Only that file's control has to survive a new search.
    assert searched == 1
    assert [entry["status"] for entry in entries].count("fault") == 3
    edit(softmax / "problem.py", "Range(-200, 200)", "Range(-1, 1)")
    entries, searched = find(softmax, **options, budget=50)
    assert searched == 5
    assert {entry["status"] for entry in entries} == {"control", "undecided"}


def test_a_mild_fault_keeps_a_cheap_witness_and_its_largest_error(softmax, quotient):
    folder = quotient("uneven", "y[$I] = $A / $B * (n == 1 ? 1.001f : 1.0001f);")
    for _ in ("searched", "replayed"):
        (entry,), _ = find(softmax, rules=folder, rule="uneven")
        assert entry["witness"]["dims"] == {"M": 1, "N": 133}
        assert entry["severity"] == pytest.approx(1e-3, rel=0.01)


def test_a_mutant_whose_outputs_change_is_searched_further(softmax, quotient):
    quotient("changes", "y[$I] = $A * (1 / $B);")
    folder = quotient("never-changes", "y[$I] = fminf($A / $B, 2);")
    entries, _ = find(softmax, rules=folder, rule=["changes", "never-changes"])
    assert {e["rule"]: e["inputs_tried"] for e in entries} == {"changes": 800, "never-changes": 200}


def test_a_stored_witness_counts_only_if_it_replays(softmax):
    data = stored(softmax)
    for recipe in data["recipes"].values():
        recipe["tensors"] = {"x": {"scale": 0.001}}
    (softmax / "witnesses.json").write_text(json.dumps(data))
    report = mutkern.run_audit(softmax / "checker.py", softmax, rule="split-exp", device="cpu")
    assert [mutant["status"] for mutant in report["mutants"]] == ["undecided"] * 3
    assert report["families"]["precision"]["faults"] == 0


def test_a_wrong_control_is_published_and_does_not_blind_the_judge(softmax, quotient, command):
    folder = quotient("not-benign", "y[$I] = $A / $B * 1.02f;", "benign = true\ncalibrates = true")
    quotient("gain", "y[$I] = $A / $B * 1.0001f;")
    options = ("--rules", folder, "--rule", "not-benign", "--rule", "gain", "--device", "cpu")
    result = command("audit", softmax / "checker.py", "--corpus", softmax, *options)
    assert "Controls that the judge found wrong; their rule or the judge has a bug (1)" in result.stdout
    report = json.loads((softmax.parent / "mutkern.out" / "report.json").read_text())
    assert [control["status"] for control in report["excluded_controls"]] == ["convicted"]
    assert (report["families"]["arithmetic"]["controls"], report["families"]["arithmetic"]["faults"]) == (
        0,
        1,
    )


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"format": 1', '"format": 2', "this is format 2"),
        ('"recipes": {', '"recipes": [', "damaged"),
        ('"recipes"', '"recipe"', "'recipes' is missing"),
        ('"ordinary"', '"odd"', "unknown schedule"),
    ],
)
def test_a_damaged_witness_file_is_refused_and_left_alone(softmax, old, new, complaint):
    edit(softmax / "witnesses.json", old, new)
    damaged = (softmax / "witnesses.json").read_bytes()
    with pytest.raises(mutkern.MutkernError, match=rf"witnesses\.json: .*{complaint}"):
        find(softmax, rule="split-exp")
    assert (softmax / "witnesses.json").read_bytes() == damaged
