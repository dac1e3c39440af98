"""Shards, and their merge."""

import json
import shutil

import pytest
from conftest import SOFTMAX

import mutkern

CHECKER = SOFTMAX / "checker.py"
OPTIONS = {"rule": ["half-exp", "wide-exp", "short-bound", "all-zeros"], "device": "cpu"}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("shard") for _ in range(3)]
    for index, folder in enumerate(folders, 1):
        mutkern.run_audit(CHECKER, SOFTMAX, shard=(index, 3), out=folder, **OPTIONS)
    return folders


def test_merged_shards_are_the_whole_audit(shards, command, tmp_path):
    result = command(
        "merge", *shards[::-1], "--out", "all", "--min-detection", 100, PYTHONPROFILEIMPORTTIME="1"
    )
    assert result.returncode == 1 and "GATE FAILED" in result.stdout and "| torch\n" not in result.stderr
    merged = json.loads((tmp_path / "all" / "report.json").read_text())
    assert merged == mutkern.run_audit(CHECKER, SOFTMAX, **OPTIONS) and merged["findings"]
    assert (tmp_path / "all" / "report.html").exists()


def test_a_duplicate_in_another_shard_counts_once(write_rule, tmp_path):
    for name in ("arithmetic/a-twin", "arithmetic/b-twin"):
        write_rule(name, "expf($A)", "exp2f($A)", ["a = expf(b);", "a = exp2f(b);"])
    for name, head in {
        "sync/c-twin": "",
        "sync/d-twin": "",
        "sync/e-twin": "benign = true",
        "sync/f-twin": "benign = true",
    }.items():
        rules = write_rule(name, "-3.0e38f", "-3.1e38f", ["a = -3.0e38f;", "a = -3.1e38f;"], head=head)
    options, count = {"rule": "*-twin", "rules": rules, "device": "cpu", "explain": False}, 3
    whole = mutkern.run_audit(CHECKER, SOFTMAX, **options)
    parts = [
        mutkern.run_audit(CHECKER, SOFTMAX, shard=(k + 1, count), out=tmp_path / str(k), **options)
        for k in range(count)
    ]
    assert sum(m["status"] == "detected" for part in parts for m in part["mutants"]) > 2
    assert (whole["families"]["arithmetic"]["faults"], len(whole["controls"])) == (2, 1)
    assert mutkern.merge_shards(tmp_path / str(k) for k in range(count)) == whole


def test_comparisons_merge_and_a_shard_may_be_empty(tmp_path):
    checkers, options = [CHECKER, "kernelbench_legacy"], {"rule": "capped-tile", "device": "cpu"}
    for index in (1, 2):
        mutkern.compare_checkers(checkers, SOFTMAX, shard=(index, 2), out=tmp_path / str(index), **options)
    merged = mutkern.merge_shards([tmp_path / "1", tmp_path / "2"], tmp_path / "all")
    whole = mutkern.compare_checkers(checkers, SOFTMAX, **options)
    for checker in (*merged["checkers"], *whole["checkers"]):
        assert checker.pop("seconds") > 0
    assert merged == whole and len(whole["variants"]) == 1
    assert (tmp_path / "all" / "checker" / "report.json").exists()


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (("provenance", "hashes", "checker"), "0", "differ in the checker"),
        (("provenance", "hashes", "corpus"), "0", "differ in the corpus"),
        (("settings", "seed"), 1, "differ in the setting seed"),
        (("settings", "shard"), [3, 4], "differ in the number of shards"),
        (("settings", "shard"), [1, 3], "are both shard 1/3"),
        (("settings", "shard"), None, "not a shard"),
        (("environment", "device"), "cuda", "differ in the device"),
        (("environment", "versions", "triton"), "0", "differ in the version of triton"),
        (("originals", 0, "status"), "rejected", "which originals the checker accepts"),
        (("shard", "ids"), [], "does not have the mutants that it lists"),
    ],
)
def test_mismatched_shards_are_refused(shards, tmp_path, cli, keys, value, message):
    path = shutil.copytree(shards[2], tmp_path / "odd") / "report.json"
    place = report = json.loads(path.read_text())
    for key in keys[:-1]:
        place = place[key]
    place[keys[-1]] = value
    path.write_text(json.dumps(report))
    result = cli("merge", *shards[:2], path.parent, "--out", tmp_path / "all")
    assert result.exit_code == 2 and message in result.stderr and not (tmp_path / "all").exists()


def test_missing_shards_are_refused_and_none_is_overwritten(shards, tmp_path):
    with pytest.raises(mutkern.MutkernError, match="missing: shard 1/3 and 3/3"):
        mutkern.merge_shards([shards[1]])
    with pytest.raises(mutkern.MutkernError, match=r"report.json: No such file"):
        mutkern.merge_shards([*shards[:2], tmp_path])
    with pytest.raises(mutkern.MutkernError, match="would be lost"):
        mutkern.merge_shards(shards, shards[0])


@pytest.mark.parametrize("shard", ["0/2", "3/2", "1", "a/b", "1/0"])
def test_a_bad_shard_is_named(cli, shard):
    result = cli("audit", CHECKER, "--corpus", SOFTMAX, "--shard", shard)
    assert result.exit_code == 2 and shard in result.stderr
