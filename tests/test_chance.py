"""Verdicts that vary from run to run must neither fail a gate on unchanged code, nor excuse a real loss."""

import json

import pytest
from conftest import SOFTMAX, rescored

import mutkern
from mutkern.report.odds import chance_of_fall, odds
from mutkern.report.schema import to_json

# As with a race on a GPU, the seed does not decide the verdict: it notices a wrong answer in every Nth run.
NOTICES_SOMETIMES = """
    import os, tempfile, torch

    def check(kernel):
        x = torch.randn(3, 200)
        is_right = torch.allclose(kernel(x), x.softmax(-1))
        if is_right and not {rejects_originals}:
            return True
        os.close(tempfile.mkstemp(dir={folder!r})[0])
        return len(os.listdir({folder!r})) % {period} != 0
"""


@pytest.fixture
def audit(cli, write, tmp_path):
    def audit(name, period, *more, rejects_originals=False):
        (folder := tmp_path / f"{name} runs").mkdir()
        text = NOTICES_SOMETIMES.format(
            folder=str(folder), period=period, rejects_originals=rejects_originals
        )
        words = ["--corpus", SOFTMAX, "--rule", "capped-tile", "--device", "cpu", "--no-explain", "-j", "1"]
        result = cli("audit", write("checker.py", text), *words, "--out", tmp_path / name, *more)
        (fault,) = json.loads((tmp_path / name / "report.json").read_text())["mutants"]
        return result, fault

    return audit


def test_a_changed_verdict_is_repeated_until_chance_is_ruled_out(audit, tmp_path):
    assert audit("old", 1)[1]["status"] == "detected"
    baseline = "--baseline", tmp_path / "old"

    result, fault = audit("rare", 25, *baseline)
    assert (result.exit_code, fault["status"]) == (0, "missed")
    assert (fault["repeats"]["rejections"], fault["repeats"]["runs"]) == (2, 60)
    assert "That can be chance: the checker rejected it in 2 of 60 runs" in result.stdout

    result, fault = audit("never", 1000, *baseline)
    assert (result.exit_code, fault["repeats"]["rejections"], fault["repeats"]["runs"]) == (1, 0, 60)

    result, fault = audit("flaky", 11, *baseline, rejects_originals=True)
    assert (result.exit_code, fault["status"], fault["repeats"]) == (1, "missed", None)


@pytest.mark.parametrize(
    ("before", "after", "passes"),
    [
        ((10, 10), (3, 10), True),
        ((2, 10), (0, 60), True),
        ((2, 10), None, True),
        ((9, 10), (0, 60), False),
        ((10, 10), (0, 10), False),
        ((10, 10), (2, 60), False),
        (None, None, False),
    ],
)
@pytest.mark.parametrize("now", [{"status": "missed"}, {"status": "undecided", "reason_code": "no-witness"}])
def test_a_lost_race_fails_a_gate_only_if_its_odds_have_fallen(weak_report, before, after, passes, now):
    name = next(m["id"] for m in weak_report["mutants"] if m["status"] == "detected")
    old, new = ({"repeats": counts and to_json(odds(*counts))} for counts in (before, after))
    report, baseline = rescored(weak_report, **{name: new | now}), rescored(weak_report, **{name: old})
    gate = mutkern.check_gate(report, baseline=baseline)
    assert [remark["id"] for remark in gate["notices" if passes else "failures"]] == [name]
    assert not gate["failures" if passes else "notices"]


@pytest.mark.parametrize(
    ("rejections", "is_edited", "passes"), [(1, False, True), (1, True, False), (4, False, False)]
)
def test_a_false_kill_is_chance_only_if_it_varies_and_nothing_changed(
    weak_report, rejections, is_edited, passes
):
    name = next(c["id"] for c in weak_report["controls"] if c["status"] == "accepted")
    report = rescored(weak_report, **{name: {"status": "rejected", "repeats": to_json(odds(rejections, 4))}})
    report["provenance"]["hashes"]["checker"] += "x" * is_edited
    assert (not mutkern.check_gate(report, baseline=weak_report)["failures"]) == passes


def test_a_race_that_is_no_longer_run_is_not_lost_by_chance(weak_report):
    name = next(m["id"] for m in weak_report["mutants"] if m["status"] == "detected")
    baseline = rescored(weak_report, **{name: {"repeats": to_json(odds(5, 10))}})
    report = rescored(weak_report, **{name: {"status": "undecided", "reason_code": "unreached"}})
    assert [failure["id"] for failure in mutkern.check_gate(report, baseline=baseline)["failures"]] == [name]


def test_the_test_for_a_fall_is_fishers():
    assert chance_of_fall(odds(3, 4), odds(1, 4)) == pytest.approx(17 / 70)  # the lady tasting tea


@pytest.mark.gpu
def test_each_race_on_a_gpu_gets_a_probability():
    report = mutkern.run_audit(SOFTMAX / "checker.py", SOFTMAX, rule="drop-barrier", device="cuda", jobs=2)
    faults = [m for m in report["mutants"] if m["status"] in ("detected", "missed")]
    assert faults and all(fault["repeats"]["runs"] == 10 for fault in faults)
