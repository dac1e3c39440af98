"""The files that an earlier run left in the folder of a later one."""

import json

import pytest
from conftest import SOFTMAX, snapshot

import mutkern
from mutkern.report import output
from mutkern.report.comparison import compare
from mutkern.report.reading import read_report


@pytest.fixture
def out(weak_report, tmp_path, monkeypatch):
    """A folder with a report in every format."""
    monkeypatch.chdir(tmp_path)
    output.save(read_report(weak_report), out := tmp_path / "out")
    mutkern.write_report(out, out, output.FORMATS)
    return out


def names(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("words", "code"),
    [
        (["audit", "never.py", "--corpus", SOFTMAX, "--rule", "capped-tile", "--device", "cpu"], 3),
        (["audit", "never.py"], 2),
        (["audit", "--min-detektion", "5"], 2),
        (["audit", "--baseline", "missing.json"], 2),
        (["merge", "missing"], 2),
    ],
)
def test_after_a_failed_run_the_earlier_report_is_kept_but_passes_no_gate(out, write, cli, words, code):
    write("never.py", "def check(kernel): return True")
    before = snapshot(out)
    assert cli(*words, "--out", out).exit_code == code
    for source in (out, out / "report.json"):
        result = cli("report", source, "--min-detection", 0)
        assert result.exit_code == 4 and "is from an earlier run" in result.stderr
    assert names(out).isdisjoint(format.file for format in output.FORMATS.values())
    assert set(before.values()) <= set(snapshot(out).values())
    assert mutkern.check_gate(json.loads((out / "report.json").read_text()), baseline=out)["passed"]


def test_a_failed_call_makes_a_comparison_and_its_parts_out_of_date(weak_report, tmp_path):
    reports = dict.fromkeys("ab", read_report(weak_report))
    output.save(compare(reports, {}, {"a": 1, "b": 1}, ""), tmp_path, reports)
    with pytest.raises(mutkern.MutkernError, match="above zero"):
        mutkern.compare_checkers(["strict"], SOFTMAX, out=tmp_path, sample=0)
    for folder in (tmp_path, tmp_path / "a"):
        with pytest.raises(mutkern.MutkernError, match="from an earlier run"):
            mutkern.check_gate(folder)
        assert not list(folder.glob("*.html"))


def test_no_earlier_format_stays_beside_a_new_report_and_the_users_files_do(out, weak_report, write, cli):
    own = [write(f"out/{name}", "mine") for name in ("junit.xml", "badge.svg.old")]
    output.save(read_report(weak_report), out)
    assert {name for name in names(out) if not name.endswith(".old")} == {
        "report.json",
        "report.html",
        "junit.xml",
    }
    assert cli("report", out, "--format", "badge", "--min-detection", 0).exit_code == 0
    assert [path.read_text() for path in own] == ["mine", "mine"]
    assert names(out).isdisjoint({"report.html.old", "badge.svg.old.old"}) and "report.md.old" in names(out)


def test_the_report_command_opens_the_folder_that_the_settings_name(out, write, cli):
    write("pyproject.toml", "[tool.mutkern]\nout = 'out'")
    assert cli("report").exit_code == 0
    assert (cli("audit", "--no-such-option").exit_code, cli("report").exit_code) == (2, 4)
