"""`--incremental` reuses a verdict only where a new run could not give another."""

import shutil

import pytest
from conftest import ROOT, SOFTMAX, edit

import mutkern

CHECKER = """
    import pathlib, torch

    def check(kernel):
        here = pathlib.Path(__file__).parent
        with (here / "runs").open("a") as runs:
            runs.write(".")
        limit = min(float(file.read_text()) for file in here.glob("*.limit"))
        x = torch.randn(3, 200)
        return torch.allclose(kernel(x), x.softmax(-1), atol=limit)
"""
ON_ORIGINALS = 10  # five seeds for each of two


@pytest.fixture
def audit(write, softmax, tmp_path):
    """Returns how often the checker ran, after checking that the report is that of a new audit."""
    checker, _ = write("checks/checker.py", CHECKER), write("checks/a.limit", "10")

    def audit(**options):
        options = {"rule": ["half-exp", "own-*"], "device": "cpu", "explain": False} | options
        options |= {"rules": tmp_path / "rules"} if (tmp_path / "rules").exists() else {"rule": "half-exp"}
        (runs := checker.with_name("runs")).write_text("")
        report = mutkern.run_audit(checker, softmax, out=tmp_path / "out", incremental=True, **options)
        count = len(runs.read_text())
        assert report == mutkern.run_audit(checker, softmax, **options)
        return count - ON_ORIGINALS

    return audit


def test_whatever_the_checker_reads_counts(audit, write, tmp_path):
    assert audit() > 0
    assert audit() == 0
    for change in (
        lambda: write("checks/a.limit", "1e-6"),
        lambda: write("checks/b.limit", "1e-7"),
        lambda: (tmp_path / "checks" / "b.limit").unlink(),
        lambda: edit(tmp_path / "checks" / "checker.py", "200", "201"),
    ):
        change()
        assert audit() > 0
    assert audit() == 0
    assert audit(seed=1) > 0


def test_another_selection_or_rule_runs_only_what_is_new(audit, write, softmax):
    cheat = "summary = ''\nwrapper = 'def cheat(kernel, problem, inputs): return [{} * kernel(*inputs)[0]]'"
    whole = audit()
    assert audit(sample=1) == 0 and audit() == 0
    for factor in (0, 2):  # the id of a cheat does not depend on its code
        write("rules/cheat/own-scaled.toml", cheat.format(factor))
        assert audit() == 1
    edit(softmax / "problem.py", "import torch", "import torch  # edited")
    assert audit() == whole + 1


def test_a_library_starts_again_after_any_edit(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(project := shutil.copytree(ROOT / "examples" / "library", tmp_path / "library"))

    def audit():
        stages = set()
        options = {"rule": "half-root", "device": "cpu", "variations": 0, "out": "out", "incremental": True}
        report = mutkern.audit_library(
            "tests", "norms/ops.py", progress=lambda s, *_: stages.add(s), **options
        )
        return report, "Auditing controls and a first sample" in stages

    (first, ran), (second, ran_again) = audit(), audit()
    assert first == second and (ran, ran_again) == (True, False)
    (project / "tests" / "conftest.py").write_text("LIMIT = 1\n")
    assert audit()[1] and "conftest.py has changed" in caplog.text


def test_a_command_is_refused(command):
    result = command("audit", "--command", "true {solution}", "--corpus", SOFTMAX, "--incremental")
    assert result.returncode == 2 and "cannot see all that it reads" in result.stderr
