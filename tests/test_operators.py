"""Operators with choices, updated inputs, empty sizes, infinities and state."""

import shutil

import pytest
from conftest import ROOT

import mutkern


@pytest.fixture
def operator(tmp_path):
    return lambda name: shutil.copytree(ROOT / "tests" / "operators" / name, tmp_path / name)


def audit(folder, rule, checker="checker.py"):
    rules = [folder / "rules"] * (folder / "rules").exists()
    return mutkern.run_audit(folder / checker, folder, rule=rule, rules=rules, device="cpu", jobs=1)


@pytest.mark.parametrize(
    ("name", "rule", "misses", "cause", "words"),
    [
        ("state-cache", "own-*", 1, "values", "slots, and then all, are the padding index -1"),
        ("minus-infinity", "drop-zero-guard", 2, "values", "a_lse and b_lse hold -inf at the same places"),
        ("legal-nan", "own-*", 1, "values", "are NaN"),
        ("empty-batch", "own-*", 1, "shape", "Add T=0."),
        ("index-dtype", "own-*", 1, "dtype", "indices.dtype=torch.int64"),
        ("autotune-reset", "own-*", 1, "unchecked-output", "every call"),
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
