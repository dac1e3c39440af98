"""`--within`: a sample that grows until the time is up. The tests move the deadline, and do not wait."""

import json
import shlex
import shutil

import pytest
from conftest import ROOT, SOFTMAX

import mutkern
from mutkern.api.request import Request
from mutkern.api.rounds import Rounds
from mutkern.cli.progress import progress_display

RULES = [
    "short-bound",
    "half-exp",
    "drop-term",
    "capped-tile",
    "cleared-output",
    "all-zeros",
    "gain-error",
    "inclusive-bound",
    "half-operand",
    "remainder-dropped",
]
OPTIONS = {"rule": RULES, "device": "cpu", "jobs": 1, "explain": False}
CHECKER = """
    import os, torch

    def check(kernel):
        with open(os.path.dirname(__file__) + "/runs", "a") as runs:
            runs.write(".")
        x = torch.randn(3, 200)
        return torch.allclose(kernel(x), x.softmax(-1), atol=1e-4)
"""


@pytest.fixture
def time_is_up_after(monkeypatch):
    """Returns an `interim` that lets so many rounds end in time. It keeps their reports."""

    def after(rounds):
        def interim(report):
            reports.append(report)

        interim.reports = reports = []
        deadline = property(lambda request: request.started + 1e6 * (len(reports) + 1 < rounds))
        monkeypatch.setattr(Request, "deadline", deadline)
        return interim

    return after


def test_what_fits_is_the_sample_of_its_command_and_resume_gives_the_whole(
    write, tmp_path, command, time_is_up_after
):
    checker, out, interim = write("checks/checker.py", CHECKER), tmp_path / "out", time_is_up_after(2)
    runs, corpus = checker.with_name("runs"), shutil.copytree(SOFTMAX, tmp_path / "softmax")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        part = mutkern.run_audit(checker, corpus, within=60, out=out, interim=interim, **OPTIONS)
    sizes = [len(report["mutants"]) for report in interim.reports]
    assert sizes[0] == 8 < sizes[1] == len(part["mutants"]) == part["settings"]["sample"] and len(sizes) == 2
    assert part["complete"] and part["intervals"]["all"] and part["settings"]["within"] == 60
    assert "Stopped after 60 s" in command("report", out).stdout

    assert command(*shlex.split(part["provenance"]["command"])[1:], "--out", "sample").returncode == 0
    sample = json.loads((tmp_path / "sample" / "report.json").read_text())
    assert [sample[key] == part[key] for key in ("mutants", "controls", "intervals")] == [True] * 3

    # However little time a further run has, it reports no less.
    again = mutkern.run_audit(checker, corpus, within=1e-3, out=out, resume=True, **OPTIONS)
    assert len(again["mutants"]) >= len(part["mutants"])

    reports, counts = [], []
    for options in ({"out": out, "resume": True}, {}):
        runs.write_text("")
        reports.append(mutkern.run_audit(checker, corpus, **OPTIONS, **options))
        counts.append(len(runs.read_text()))
    assert reports[0] == reports[1] and len(reports[0]["mutants"]) > sizes[1]
    assert 0 < counts[0] < counts[1] - part["families"]["arithmetic"]["faults"]


def test_with_time_to_spare_it_is_the_whole_audit_and_no_variant_runs_twice(write):
    checker = write("checks/checker.py", CHECKER.replace("atol=1e-4)", "atol=1e-4) or True"))
    reports, counts = [], []
    for options in ({"within": 1e6}, {}):
        (runs := checker.with_name("runs")).write_text("")
        reports.append(mutkern.run_audit(checker, SOFTMAX, **OPTIONS | {"rule": RULES[:5]}, **options))
        counts.append(len(runs.read_text()))
    assert reports[0] == reports[1] and counts[0] == counts[1] and len(reports[0]["mutants"]) > 8


def test_a_library_is_varied_only_after_all_mutants_have_run(tmp_path, monkeypatch, time_is_up_after):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples" / "library", tmp_path / "library"))
    options = {"rule": "drop-epsilon", "device": "cpu", "within": 60, "out": "out", "variations": 4}
    quick = mutkern.audit_library("tests", "norms/ops.py", interim=time_is_up_after(1), **options)
    assert "search" not in quick and quick["settings"]["variations"] == 0 and not quick["settings"]["sample"]
    assert "--variations 0" in quick["provenance"]["command"]
    whole = mutkern.audit_library(
        "tests", "norms/ops.py", interim=time_is_up_after(9), resume=True, **options
    )
    assert "search" in whole and "within" not in whole["settings"] and whole["settings"]["variations"] == 4


def test_rounds_use_the_time_and_end_before_it_does(monkeypatch):
    now, done, finished = 0.0, 0, []
    monkeypatch.setattr("time.monotonic", lambda: now)
    rounds = Rounds(10_000, 2, deadline=60.0)
    while (now := now + 0.5 + (rounds.size - done) / 4) < 60:
        finished.append(done := rounds.size)
        rounds.advance()
    assert done > 0.9 * 60 * 4 and len(finished) < 10


def test_a_terminal_shows_the_table_and_the_time_left(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with progress_display(within=500) as display:
        display.show(json.loads((ROOT / "reports" / "presets" / "comparison.json").read_text()))
    shown = capsys.readouterr().err
    assert "kernelbench" in shown and " s left" in shown


def test_it_does_not_go_with_shards(command):
    result = command("audit", "strict", "--corpus", SOFTMAX, "--within", "5", "--shard", "1/2")
    assert result.returncode == 2 and "--within does not go with --shard" in result.stderr
