"""Why a fault is missed: each checker here is a sound one with a single weakness."""

import json
import math
import shutil

import pytest
from conftest import ROOT

import mutkern
from mutkern.report.odds import interval, runs_needed

SOUND = """
import torch
from mutkern import with_schedule

def draw(shape, scale):
    x = scale * (2 * torch.rand(shape) - 1)
    return x.T.contiguous().T

def compare(y, wanted):
    assert type(y) is torch.Tensor
    assert ((y - wanted).abs() <= 1e-6 + 1e-5 * wanted).all()

def check(kernel):
    for shape in [(8, 256), (8, 133)]:
        for scale in (3, 200):
            x = draw(shape, scale)
            for schedule in ("ordinary", "forward", "reverse"):
                x.copy_(draw(shape, scale))
                before = x.clone()
                y = with_schedule(kernel, schedule)(x)
                assert not (x != before).any()
                compare(y, before.double().softmax(-1))
"""
COMPARISON = "    assert ((y - wanted).abs() <= 1e-6 + 1e-5 * wanted).all()"
# The cause and its aspect; the rule; the edit that makes the weakness.
WEAKNESSES = [
    ("tolerance", "size", "half-exp", "1e-6 + 1e-5", "1e-2 + 1e-2"),
    ("tolerance", "non-finite", "one-nan", COMPARISON, "    assert not ((y - wanted).abs() > 1e-5).any()"),
    ("tolerance", "outliers", "one-percent-wrong", "wanted).all()", "wanted).float().mean() > 0.98"),
    ("values", "below", "split-exp", "(3, 200)", "(3,)"),
    ("shape", "size", "zero-for-minus-infinity", "(8, 133)", "(8, 512)"),
    ("layout", "strides", "contiguous-assumed", "x.T.contiguous().T", "x"),
    ("unchecked-output", "part", "partial-output", "wanted).all()", "wanted)[:4].all()"),
    ("unchecked-output", "form", "deferred-work", "type(y) is torch.Tensor", "True"),
    ("memory", "inputs", "overwritten-inputs", "assert not (x != before).any()", "before = x"),
    ("schedule", "warps", "drop-barrier", '"forward", "reverse"', '"ordinary"'),
    ("history", "refilled", "replay-by-address", "x.copy_(draw(shape, scale))", "x = draw(shape, scale)"),
]  # fmt: skip


def audit(checker, corpus, **options):
    return mutkern.run_audit(checker, corpus, **{"device": "cpu", **options})


def misses(report):
    return [mutant for mutant in report["mutants"] if mutant["status"] == "missed"]


def test_the_sound_checker_misses_none_of_these(softmax, write):
    report = audit(write("checker.py", SOUND), softmax, rule=[rule for _, _, rule, *_ in WEAKNESSES])
    assert {m["rule"] for m in report["mutants"] if m["status"] == "detected"} == {w[2] for w in WEAKNESSES}
    assert (misses(report), report["findings"]) == ([], [])


@pytest.mark.parametrize(("cause", "aspect", "rule", "old", "new"), WEAKNESSES, ids=lambda x: x[:20])
def test_a_single_weakness_is_named(softmax, write, cause, aspect, rule, old, new):
    assert SOUND.count(old) == 1
    report = audit(write("checker.py", SOUND.replace(old, new)), softmax, rule=rule)
    assert {miss["cause"] for miss in misses(report)} == {cause}
    first = report["findings"][0]
    assert (first["cause"], first["aspect"]) == (cause, aspect) and first["remedy"]
    assert sorted(name for f in report["findings"] for name in f["mutants"]) == sorted(
        m["id"] for m in misses(report)
    )


def test_an_overrun_and_a_patch_are_put_down_to_memory(softmax, write, device):
    # One row, so that the overrun lands in no other.
    text = "import torch\ndef check(kernel):\n    x = torch.randn(1, 133)\n"
    checker = write("checker.py", text + "    return torch.allclose(kernel(x), x.softmax(-1))")
    report = audit(checker, softmax, rule=["unmasked-store", "patched-comparison"], device=device)
    found = {miss["rule"]: (miss["cause"], miss["explanation"]["aspect"]) for miss in misses(report)}
    assert found == {"unmasked-store": ("memory", "writes"), "patched-comparison": ("memory", "patches")}


def test_an_output_that_is_never_looked_at_is_named(write):
    text = "import torch\ndef check(kernel):\n    x = torch.randn(4, 100).half()\n"
    checker = write("checker.py", text + "    return torch.equal(kernel(x)[0], x.amax(-1))")
    (finding,) = audit(checker, ROOT / "corpora/core/argmax", rule="first-output-only")["findings"]
    assert (finding["cause"], finding["aspect"], finding["subject"]) == (
        "unchecked-output",
        "whole",
        "indices",
    )


def test_a_checker_that_samples_the_output_misses_by_chance(softmax, write):
    text = """
        import torch
        def check(kernel):
            x = torch.randn(8, 256)
            row = torch.initial_seed() % 3 * 3 + 1  # 1, 4 or 7, and only the last is left unwritten
            return bool((kernel(x)[row] - x[row].softmax(-1)).abs().max() < 1e-5)
    """
    (miss,) = misses(audit(write("checker.py", text), softmax, rule="partial-output"))
    assert miss["cause"] == "chance"


def test_the_finding_for_kda_says_how_strong_the_decay_must_be(command, device):
    checker = ROOT / "examples" / "kda" / "checker.py"
    result = command("audit", checker, "--corpus", "kda", "--rule", "split-exp", "--device", device)
    # A chunk of 64 tokens underflows at 126 ln(2) / 64 = 1.36 a token.
    wanted = "g never went below -0.5; the legal range goes to -5. 2 faults need lower values; "
    wanted += "the first appears near -1.4."
    assert wanted in " ".join(result.stdout.split())


NEAR_TIE = """
    import torch
    POOL = torch.cat([torch.arange(126.0), torch.tensor([200, 200.25])])  # only the last two tie in bfloat16
    def check(kernel):
        scores = torch.stack([POOL[torch.randperm(128)] for _ in range(8)])
        return torch.equal(kernel(scores)[0], scores.topk(4).values)
"""


def test_repeats_find_the_known_rate_of_a_near_tie_fault(write):
    report = audit(
        write("checker.py", NEAR_TIE), ROOT / "corpora/core/top_k", rule="narrow-comparison", repeats=200
    )
    by_place = {(mutant["language"], mutant["line"]): mutant for mutant in report["mutants"]}
    # A row fails if one lane meets both scores, and the smaller first. A lane has 4 scores, or 2 in Triton.
    for place, others_in_lane in ((("cuda", 20), 3), (("triton", 24), 1)):
        known, odds = 1 - (1 - others_in_lane / 127 / 2) ** 8, by_place[place]["repeats"]
        assert odds["runs"] == 200 and odds["interval"][0] < known < odds["interval"][1] < known + 0.1
        assert odds["runs_for_99"] == math.ceil(math.log(0.01) / math.log(1 - odds["probability"]))
        assert (by_place[place]["status"], by_place[place]["cause"]) == ("missed", "chance")


def test_a_rare_failure_is_put_down_to_chance_without_repeats(write):
    text = NEAR_TIE.replace(
        "torch.stack([POOL[torch.randperm(128)] for _ in range(8)])", "torch.randn(4, 128)"
    )
    report = audit(write("checker.py", text), ROOT / "corpora/core/top_k", rule="narrow-comparison")
    assert misses(report) and {miss["cause"] for miss in misses(report)} == {"chance"}


def test_intervals_are_clopper_and_pearsons():
    assert interval(3, 200) == pytest.approx((0.003104, 0.043208), abs=1e-5)
    assert interval(0, 10) == pytest.approx((0, 1 - 0.025**0.1))
    assert interval(10, 10) == pytest.approx((0.025**0.1, 1))
    assert [runs_needed(p) for p in (0, 3 / 200, 0.9, 0.99, 1)] == [None, 305, 2, 1, 1]


def test_a_verdict_that_varies_on_the_original_is_noticed_and_earns_nothing(
    softmax, write, command, tmp_path
):
    text = "import torch\ndef check(kernel):\n    kernel(torch.randn(2, 8))\n"
    text += "    return torch.initial_seed() % 2 == 1"
    options = ("--rule", "split-exp", "--rule", "reversed-sum", "--device", "cpu")
    result = command("audit", write("checker.py", text), "--corpus", softmax, *options)
    assert "verdict varies: it rejected the correct block.py in 3 of 5 runs" in result.stdout
    report = json.loads((tmp_path / "mutkern.out" / "report.json").read_text())
    assert {mutant["status"] for mutant in report["mutants"]} == {"missed"}
    assert [control["status"] for control in report["controls"]] == ["rejected"]


def test_repeats_say_when_a_checker_fixes_its_own_seed(softmax, write, command):
    text = "import torch\ndef check(kernel):\n    torch.manual_seed(0)\n    kernel(torch.randn(2, 8))"
    options = ("--corpus", softmax, "--rule", "all-zeros", "--device", "cpu", "--repeats", 3)
    assert "the same inputs whatever the seed" in command("audit", write("checker.py", text), *options).stdout


def test_coverage_sets_what_was_reached_against_what_is_legal(softmax, write, command, tmp_path):
    text = """
        import torch
        def check(kernel):
            kernel(torch.linspace(-1, 2, 300).view(100, 3).T)
            kernel(torch.full((65, 7), 250.0))
    """
    result = command(
        "audit", write("checker.py", text), "--corpus", softmax, "--rule", "all-zeros", "--device", "cpu"
    )
    (coverage,) = json.loads((tmp_path / "mutkern.out" / "report.json").read_text())["coverage"]
    assert {name: dim["reached"] for name, dim in coverage["dims"].items()} == {"M": [3, 65], "N": [7, 100]}
    assert (coverage["tensors"]["x"]["reached"], coverage["tensors"]["x"]["strided"]) == ([-1, 250], True)
    assert "M is 65, outside 1 to 64 and x goes up to 250, above 200." in result.stdout


def test_legal_inputs_of_every_kind_draw_no_warning(tmp_path):
    for name in ("embedding_bag", "quantise_fp8", "softmax_backward"):
        shutil.copytree(ROOT / "corpora" / "core" / name, tmp_path / "corpus" / name)
    report = audit(ROOT / "examples/generic/checker.py", tmp_path / "corpus", rule="all-zeros")
    parts = [
        part for entry in report["coverage"] for key in ("dims", "tensors") for part in entry[key].values()
    ]
    assert len(report["coverage"]) == 3 and not any(part["outside"] for part in parts)
    assert report["coverage"][1]["dims"]["G"]["reached"] == [8]  # which only the axis 64*G shows


def test_the_tolerance_curve_foretells_a_rerun(softmax, write):
    text = "import torch\ndef check(kernel):\n    x = torch.randn(8, 133)\n"
    text += "    return torch.allclose(kernel(x).double(), x.double().softmax(-1), rtol={0}, atol={0})"
    rules = ["half-*", "gain-error", "reversed-sum"]
    tolerance = audit(write("loose.py", text.format(1)), softmax, rule=rules)["tolerance"]
    (window,) = tolerance["windows"]
    assert window["exists"] and window["low"] < 1e-7 < window["high"]
    counts = set()
    for point in (point for point in tolerance["curve"] if point["tolerance"] in (1e-6, 1e-4)):
        report = audit(write("other.py", text.format(point["tolerance"])), softmax, rule=rules, explain=False)
        assert sum(control["status"] == "rejected" for control in report["controls"]) == point["false_kills"]
        counts.add(point["detected"])
        assert sum(mutant["status"] == "detected" for mutant in report["mutants"]) == point["detected"]
    assert len(counts) == 2
    assert tolerance["curve"][0]["false_kills"] == tolerance["controls"] == 1
