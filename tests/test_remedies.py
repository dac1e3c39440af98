"""Every printed remedy is followed to the letter, and must keep its promise."""

import re
import shutil

import pytest
from conftest import ROOT, SOFTMAX

import mutkern

MILD_AND_LOOSE = """
import torch
def check(kernel):
    x = torch.randn(4, 128)
    assert torch.allclose(kernel(x), x.softmax(-1), rtol=1e-2, atol=1e-2)
"""
CARELESS = """
import torch
def check(kernel):
    x = 20 * torch.randn(1, 133)
    y = kernel(x)
    assert not ((y - x.softmax(-1))[:, :64].abs() > 1e-5).any()
"""
FOLLOWING = """
import sys
sys.path.append({tests!r})
from following_remedies import follow, recording
weak = check
def check(kernel, problem):
    inputs = []
    weak(recording(kernel, inputs), *[problem] * (weak.__code__.co_argcount - 1))
    follow({remedy!r}, kernel, problem, inputs, {witness!r})
"""
CONTROLS = ["reversed-sum", "fast-exp", "other-tile-size", "regrouped-product"]
CASES = {
    "mild and loose": (
        MILD_AND_LOOSE,
        [
            "half-exp",
            "split-exp",
            "zero-for-minus-infinity",
            "contiguous-assumed",
            "floor-tiles",
            "gain-error",
        ],
        {"tolerance", "values", "shape", "layout"},
    ),
    "careless": (
        CARELESS,
        [
            "unmasked-store",
            "drop-barrier",
            "one-nan",
            "partial-output",
            "replay-by-address",
            "overwritten-inputs",
        ],
        {"memory", "schedule", "unchecked-output", "history"},
    ),
    "constant-gradient": (None, ["broadcast-assumed"], {"values"}),
}


def corpus_and_checker(name, text, tmp_path):
    corpus = shutil.copytree(SOFTMAX if text else ROOT / "tests" / "operators" / name, tmp_path / "corpus")
    return corpus, text or (corpus / "checker.py").read_text()


@pytest.mark.parametrize("name", CASES)
def test_each_remedy_detects_the_faults_that_it_counts_and_kills_no_control(name, write, tmp_path):
    text, rules, causes = CASES[name]
    corpus, text = corpus_and_checker(name, text, tmp_path)
    options = {"rule": rules + CONTROLS, "device": "cpu", "jobs": 1}
    report = mutkern.run_audit(write("checker.py", text), corpus, **options)
    findings = [finding for finding in report["findings"] if finding["tried"]]
    assert {finding["cause"] for finding in findings} >= causes

    severe = {mutant["id"] for mutant in report["mutants"] if (mutant["severity"] or 0) > 1e-2}
    exposed = [len(severe.intersection(finding["mutants"])) for finding in findings]
    assert exposed == sorted(exposed, reverse=True)

    checkers = []
    for number, finding in enumerate(findings):
        if witness := re.search(r"mutkern replay (\S+) --no-shrink", finding["remedy"]):
            mutkern.replay(witness[1], corpus, device="cpu", shrink=False, export=tmp_path / f"{number}.pt")
        saved = witness and str(tmp_path / f"{number}.pt")
        following = FOLLOWING.format(tests=str(ROOT / "tests"), remedy=finding["remedy"], witness=saved)
        checkers.append(write(f"remedy{number}.py", text + following))
    comparison = mutkern.compare_checkers(checkers, corpus, explain=False, seed=1, **options)
    assert not comparison["unusable"] and not comparison["not_common"]
    rejected_by = {variant["id"]: variant["rejected_by"] for variant in comparison["variants"]}
    for number, finding in enumerate(findings):
        assert all(f"remedy{number}" in rejected_by[id] for id in finding["mutants"]), finding["remedy"]
    assert not any(rejected_by[control["id"]] for control in report["controls"])


SUM_PROBLEM = """
from mutkern import Dim, Implementation, Problem, Range, Tensor
problem = Problem(
    name="sum",
    dims={"N": Dim(1, 64)},
    inputs={"x": Tensor("N", Range(-4096, 4096), contiguous=True)},
    outputs={"y": Tensor("1")},
    reference=lambda x: x.sum(0, keepdim=True),
    implementations=[Implementation("sum.py", "sum.cu")],
)
"""
SUM_KERNEL = """
__global__ void sum(const float* x, float* y, float scale) {
  __shared__ volatile float shared_scale;
  if (threadIdx.x == 0) shared_scale = scale;
  __syncthreads();
  if (threadIdx.x == 32 && x[blockIdx.x] != 0) atomicAdd(y, x[blockIdx.x] * shared_scale);
}
"""
SUM_LAUNCH = """
import torch
from mutkern import launch
def kernel(x):
    {first_line}
    y = torch.zeros(1, device=x.device)
    launch("sum.cu", "sum", len(x), 64, x, y, 1.0)
    return y
"""
# From first to last this sum is exact. From last to first, the large terms round the small one.
SUM_CHECKER = """
import mutkern, torch
def check(kernel):
    x = torch.tensor([4096, -4096] + [0] * 61 + [1 / 3])
    assert torch.allclose({kernel}(x).double(), x.double().sum(), {limit}, {limit})
"""


def audit_sum(write, first_line="pass", kernel="kernel", limit=1e-2, **options):
    write("sum/problem.py", SUM_PROBLEM)
    write("sum/sum.cu", SUM_KERNEL)
    corpus = write("sum/sum.py", SUM_LAUNCH.format(first_line=first_line)).parent
    checker = write("checker.py", SUM_CHECKER.format(kernel=kernel, limit=limit))
    return mutkern.run_audit(checker, corpus, device="cpu", jobs=1, **options)


def test_a_remedys_tolerance_allows_for_the_rounding_under_its_schedule(write):
    (fault,) = audit_sum(write, rule="drop-barrier")["mutants"]
    remedy = fault["explanation"]["remedy"]
    assert remedy["schedule"] == "reverse"
    reversed_kernel = 'mutkern.with_schedule(kernel, "reverse")'
    followed = audit_sum(write, kernel=reversed_kernel, limit=2 * remedy["noise"], rule="drop-barrier")
    assert followed["mutants"][0]["status"] == "detected"


@pytest.mark.parametrize(
    ("first_line", "is_tried"), [("pass", True), ("assert x.storage_offset() < 64", False)]
)
def test_guard_bands_are_no_remedy_if_the_original_fails_between_them(
    first_line, is_tried, write, write_rule
):
    example = '["atomicAdd(a, b);", "(atomicAdd(a, b), a[1] = 0);"]'
    rules = write_rule("boundary/stray", "atomicAdd($Y, $X)", "atomicAdd($Y, $X), $Y[1] = 0", example)
    (finding,) = audit_sum(write, first_line, rule="stray", rules=rules)["findings"]
    assert (finding["cause"], finding["tried"]) == ("memory", is_tried)


def test_a_constant_gradient_needs_rows_that_differ(command, tmp_path):
    corpus, _ = corpus_and_checker("constant-gradient", None, tmp_path)
    result = command(
        "audit", corpus / "checker.py", "--corpus", corpus, "--rule", "broadcast-assumed", "-j", 1
    )
    assert "upstream drawn from -1 to 1, so that upstream differs between rows" in " ".join(
        result.stdout.split()
    )


EXACTLY = "import torch\ndef check(kernel, original):\n    x = torch.randn(8, 300)\n    assert "
FALSE_KILLS = {
    "noisy-reference": "torch.equal(kernel(x), original(x))",
    "rounding": "(kernel(x) - (y := x.double().softmax(-1))).abs().max() <= (original(x) - y).abs().max()",
}


@pytest.mark.parametrize("cause", FALSE_KILLS)
def test_a_false_kill_by_rounding_is_cured_by_its_remedy(cause, softmax, write):
    text = EXACTLY + FALSE_KILLS[cause]
    options = {"rule": CONTROLS, "device": "cpu", "jobs": 1}
    report = mutkern.run_audit(write("checker.py", text), softmax, **options)
    (finding,) = report["false_kill_findings"]
    assert (finding["cause"], finding["tried"]) == (cause, True)
    assert finding["controls"] == [c["id"] for c in report["controls"] if c["status"] == "rejected"]
    limit = re.search(r"float64 at rtol = atol = (\S+)\.$", finding["remedy"])[1]
    cured = EXACTLY + f"torch.allclose(kernel(x).double(), x.double().softmax(-1), {limit}, {limit})"
    report = mutkern.run_audit(write("checker.py", cured), softmax, **options)
    assert {control["status"] for control in report["controls"]} == {"accepted"}


def test_ties_are_named_as_the_cause_of_a_false_kill(command, tmp_path):
    corpus, text = corpus_and_checker("ties", None, tmp_path)
    words = ["audit", corpus / "checker.py", "--corpus", corpus, "--rule", "other-tile-size", "-j", 1, "-v"]
    output = " ".join(command(*words).stdout.split())
    assert "[ties] The checker requires one answer in indices" in output
    assert (
        "Remedy: Compare what indices selects" in output and "The curve does not show 1 false kill" in output
    )
    cured = "__import__('mutkern.testing').testing.assert_accurate(problem, [x], kernel(x))"
    text = text.replace("assert torch.equal(kernel(x), x.argmax(-1))", cured)
    (corpus / "checker.py").write_text(text.replace("check(kernel)", "check(kernel, problem)"))
    assert "rejected 0 of 3 controls" in command(*words).stdout


def test_an_illegal_input_is_named_as_the_cause_of_a_false_kill(softmax, write, write_rule):
    # The legal values end at -200, so no row's maximum can be below this.
    example = '["float top = -3.0e38f;", "float top = -1000.0f;"]'
    rules = write_rule("boundary/low-start", "-3.0e38f", "-1000.0f", example, head="benign = true")
    text = """
        import torch
        def check(kernel):
            for x in (torch.randn(2, 100), torch.randn(2, 100) - 5000):
                assert torch.allclose(kernel(x), x.softmax(-1), atol=1e-3)
    """
    report = mutkern.run_audit(
        write("checker.py", text), softmax, rule="low-start", rules=rules, device="cpu"
    )
    (finding,) = report["false_kill_findings"]
    assert (finding["cause"], finding["subject"], finding["tried"]) == ("illegal-input", "x", True)
    assert "x is not legal (-200 to 200)" in finding["remedy"]
