"""Files that released versions wrote still open. Never edit or regenerate those in recorded/released."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from conftest import ROOT

import mutkern

RULES = ["doubled-*", "wrong-exp-base", "wide-exp", "inclusive-bound"]
OPTIONS = {"rules": "rules", "rule": RULES, "device": "cpu"}
FORMATS = ["html", "markdown", "junit", "csv", "mutation-testing", "badge"]


@pytest.fixture(scope="module", params=sorted((ROOT / "tests" / "recorded" / "released").iterdir()))
def copy(request, tmp_path_factory):
    return shutil.copytree(request.param, tmp_path_factory.mktemp("released") / "files")


@pytest.fixture(autouse=True)
def released(copy, monkeypatch):
    monkeypatch.chdir(copy)
    return copy


def stored(path):
    return json.loads(Path(path).read_text())


def verdicts(report):
    entries = (*report["mutants"], *report["controls"], *report["excluded_controls"])
    return {entry["id"]: (entry["status"], entry.get("cause")) for entry in entries}


@pytest.mark.parametrize("name", ["audit", "unjudged", "library", "shard-1"])
def test_a_report_is_shown_in_every_format_and_is_its_own_baseline(name, cli, tmp_path):
    assert len(mutkern.write_report(name, tmp_path, FORMATS)) == len(FORMATS)
    detected = sum(counts["detected"] for counts in stored(f"{name}/report.json")["families"].values())
    result = cli("report", name, "--out", tmp_path, "--baseline", f"{name}/report.json")
    assert result.exit_code == 0 and f"Detected {detected}" in result.stdout


def test_a_report_is_the_baseline_of_a_new_audit_that_replays_the_stored_witnesses():
    report = mutkern.run_audit("corpus/checker.py", "corpus", **OPTIONS)
    assert verdicts(report) == verdicts(stored("audit/report.json"))
    assert mutkern.check_gate(report, baseline="audit/report.json")["failures"] == []


def test_a_duplicate_in_a_baseline_keeps_the_verdict_of_the_variant_that_it_repeats(write):
    (duplicate,) = (m for m in stored("audit/report.json")["mutants"] if m["status"] == "duplicate")
    blind = write("blind.py", "import torch\ndef check(kernel): kernel(torch.randn(2, 9))")
    report = mutkern.run_audit(blind, "corpus", **OPTIONS | {"rule": duplicate["rule"], "explain": False})
    failures = mutkern.check_gate(report, baseline="audit/report.json")["failures"]
    assert [failure["id"] for failure in failures] == [duplicate["id"]]


@pytest.mark.parametrize("name", ["unjudged", "comparison"])
def test_faults_that_a_checker_left_unjudged_still_fail_a_gate(name):
    (failure,) = mutkern.check_gate(name, min_detection=2)["failures"]
    assert "rejects the correct block.py" in failure["text"] and "unjudged" in failure["text"]


def test_a_comparison_is_shown(cli, tmp_path):
    result = cli("report", "comparison", "--out", tmp_path, "--format", "markdown", "--format", "csv")
    assert result.exit_code == 0 and "picky" in (tmp_path / "comparison.md").read_text()


def test_shards_merge():
    merged, whole = mutkern.merge_shards(["shard-1", "shard-2"]), stored("audit/report.json")
    assert verdicts(merged) == verdicts(whole) and merged["families"] == whole["families"]


def test_an_audit_is_resumed_from_stored_verdicts(released, tmp_path):
    out, stages = shutil.copytree(released / "unjudged", released / "resumed"), {}
    before = (out / "verdicts.jsonl").read_text()
    options = OPTIONS | {
        "out": out,
        "resume": True,
        "progress": lambda stage, _, n: stages.update({stage: n}),
    }
    report = mutkern.run_audit("picky.py", "corpus", **options)
    assert verdicts(report) == verdicts(stored("unjudged/report.json"))
    assert stages.get("Auditing", 0) == sum(status == "error" for status, _ in verdicts(report).values())
    assert (out / "verdicts.jsonl.old").read_text() == before
    assert mutkern.run_audit("picky.py", "corpus", **options) == report


def test_mutants_keep_their_ids_and_witnesses(released):
    assert set((released / "ids.txt").read_text().split()) <= {
        m["id"] for m in mutkern.list_mutants("corpus")
    }
    file = stored("corpus/witnesses.json")
    for name in [name for name, record in file["mutants"].items() if record["witnesses"]][::10]:
        recipes = [file["recipes"][key] for key in file["mutants"][name]["witnesses"]]
        assert mutkern.show_mutant(name, "corpus")["witnesses"] == recipes


def test_a_new_export_has_the_tensors_of_the_stored_one(tmp_path):
    mutkern.replay("inclusive-bound-a317", "corpus", device="cpu", export=tmp_path / "new.pt")
    old, new = (torch.load(path, weights_only=True) for path in ("tensors.pt", tmp_path / "new.pt"))
    torch.testing.assert_close(new, old, equal_nan=True)


def test_a_suite_still_checks_and_a_new_one_has_all_of_its_keys(tmp_path):
    check = runpy.run_path("suite/checker.py")["check"]
    check(lambda x: x.double().softmax(-1).float(), "cpu")
    with pytest.raises(AssertionError):
        check(lambda x: x.softmax(-1) * 1.01, "cpu")
    old = stored("suite/suite.json")
    new = mutkern.build_suite("corpus", tmp_path, rule="half-exp", score="none", device="cpu")
    assert old.keys() <= new.keys() and old["problems"][0].keys() <= new["problems"][0].keys()
