"""A report in each format: the same numbers, and text that stays text."""

import csv
import io
import json
import re
import shlex
import shutil
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
from conftest import ROOT, SOFTMAX, TOOLS, entries_of, hostile, needs, rescored
from markdown_it import MarkdownIt
from msgspec.structs import replace

import mutkern
from mutkern.model import Status
from mutkern.report import output, scores
from mutkern.report.comparison import compare
from mutkern.report.intervals import intervals
from mutkern.report.privacy import without_paths
from mutkern.report.reading import read_report
from mutkern.report.schema import to_json
from mutkern.selection import Catalogue


@pytest.fixture
def render(tmp_path):
    def render(report, format):
        (path,) = mutkern.write_report(report, tmp_path, format)
        with open(path, newline="", encoding="utf-8") as file:  # noqa: PTH123
            return file.read()

    return render


def test_junit_fails_a_test_for_each_miss_and_false_kill(weak_report, render):
    root, total = (
        ElementTree.fromstring(render(hostile(weak_report), "junit")),
        scores.overall(read_report(weak_report)),
    )
    wrong = total.faults - total.detected + total.false_kills
    assert int(root.get("failures")) == len(root.findall(".//failure")) == wrong
    assert int(root.get("tests")) == len(root.findall(".//testcase")) == len(entries_of(weak_report))
    assert {element.tag for element in root.iter()} == {
        "testsuites",
        "testsuite",
        "testcase",
        "failure",
        "skipped",
    }
    assert all("</script><img" in failure.text for failure in root.findall(".//failure"))


def test_csv_has_a_row_for_each_and_no_formula(weak_report, render):
    rows = list(csv.DictReader(io.StringIO(render(hostile(weak_report), "csv"), newline="")))
    assert [row["status"] for row in rows] == [entry["status"] for entry in entries_of(weak_report)]
    assert all(row["reason"].startswith("'=cmd|") for row in rows)
    assert not any(cell.lstrip()[:1] in tuple("=+-@") for row in rows for cell in row.values())


def test_markdown_has_the_same_structure_whatever_the_text(weak_report, render):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    plain, nasty = (
        parser.render(render(report, "markdown")) for report in (weak_report, hostile(weak_report))
    )
    tags = r"<(?!/?code>)[^>]*>"  # a finding may quote code
    assert re.findall(tags, plain) == re.findall(tags, nasty) and "**bold** <code>code</code> | cell" in nasty
    assert "[link](x) **bold** `code` | cell" in nasty
    total = scores.overall(read_report(weak_report))
    assert f"Detected {total.detected} of {total.faults} faults" in plain


def test_the_mutation_testing_json_fits_the_real_schema_and_its_edits_are_the_mutants(weak_report, render):
    path = TOOLS / "node_modules/mutation-testing-report-schema/src/mutation-testing-report-schema.json"
    needs("the schema", path.exists())
    data = json.loads(render(weak_report, "mutation-testing"))
    for each in (data, json.loads(render(hostile(weak_report), "mutation-testing"))):
        jsonschema.validate(each, json.loads(path.read_text()))
    found = [mutant["status"] for file in data["files"].values() for mutant in file["mutants"]]
    total = scores.overall(read_report(weak_report))
    assert (found.count("Killed"), found.count("Survived")) == (
        total.detected,
        total.faults - total.detected,
    )


def test_each_location_and_replacement_gives_the_mutants_source(weak_report, render):
    mutants = {mutant.id: mutant for mutant in Catalogue.load(SOFTMAX, ()).mutants if not mutant.benign}
    model = weak_report["mutants"][0]
    entries = [model | entry for entry in mutkern.list_mutants(SOFTMAX) if entry["id"] in mutants]
    report = rescored(weak_report | {"mutants": entries})
    for file in json.loads(render(report, "mutation-testing"))["files"].values():
        starts = [0, *(match.end() for match in re.finditer("\n", file["source"]))]
        for own in file["mutants"]:
            start, end = (starts[p["line"] - 1] + p["column"] - 1 for p in own["location"].values())
            mutant = mutants.pop(own["id"])
            edited = file["source"][:start] + own.get("replacement", "") + file["source"][end:]
            assert start < end and (mutant.cheat or edited == dict(mutant.program.sources)[mutant.file])
    assert not mutants


def test_the_badge_says_what_its_rate_is_of(weak_report, render):
    def title(report):
        return ElementTree.fromstring(render(report, "badge")).get("aria-label")

    total = scores.overall(read_report(weak_report))
    assert title(weak_report) == f"faults detected (simulated, partial): {total.detected / total.faults:.1%}"
    assert title(rescored(weak_report, **{weak_report["mutants"][0]["id"]: {"status": "error"}})).endswith(
        "incomplete"
    )


def test_on_github_only_our_own_lines_are_commands(weak_report, cli, tmp_path):
    (tmp_path / "report.json").write_text(json.dumps(hostile(weak_report)))
    environment = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(summary := tmp_path / "summary.md")}
    output = cli("report", tmp_path, "--min-detection", 100, **environment).stdout
    token = re.match(r"::stop-commands::(\w+)\n", output)[1]
    commands = re.split("[\r\n]", output.partition(f"\n::{token}::\n")[2].rstrip("\n"))
    assert commands[0].startswith("::error title=mutkern gate::detection is")
    wrong = {(e["file"], e["line"]) for e in entries_of(weak_report) if e["status"] in ("missed", "rejected")}
    assert len(commands) == 1 + min(len(wrong), 10)
    assert all(
        re.fullmatch(r"::warning file=[^,:]+,line=\d+,title=[^,:]+::.*", line) for line in commands[1:]
    )
    assert "\x1b" not in output and "The gate FAILED" in summary.read_text()
    assert not cli("report", tmp_path, "--annotations", "none", **environment).stdout.startswith("::")


def test_github_gets_ten_annotations_of_a_level_one_a_line_and_the_worst_first(weak_report, cli, tmp_path):
    miss = next(mutant for mutant in weak_report["mutants"] if mutant["status"] == "missed")
    kill = next(control for control in weak_report["controls"] if control["status"] == "rejected")
    misses = [
        miss | {"id": f"m{line}-{copy}", "line": line, "severity": line * (1 if copy else 2)}
        for line in range(1, 41)
        for copy in range(3 if line == 25 else 2)
    ]
    report = rescored(weak_report | {"mutants": misses, "controls": [kill | {"line": 99}]})
    baseline = rescored(report, **{m["id"]: {"status": "detected"} for m in misses if m["line"] <= 20})
    for name, data in (("report.json", report), ("baseline.json", baseline)):
        (tmp_path / name).write_text(json.dumps(data))
    gate = ["--baseline", tmp_path / "baseline.json", "--max-false-kills", 0]
    output = cli("report", tmp_path, *gate, "--annotations", "github").stdout
    errors, warnings = (re.findall(rf"^::{level} .*", output, re.M) for level in ("error", "warning"))
    assert "false kills are" in errors[0] and errors[-1].endswith("The log has 12 more.")
    assert re.findall(r"line=(\d+)", "".join(errors)) == [*map(str, range(20, 12, -1))]
    assert re.findall(r"line=(\d+)", "".join(warnings)) == [*map(str, (25, 99, *range(40, 32, -1)))]
    assert "title=m25-0::" in warnings[0] and warnings[0].endswith("This line has 2 more.")


def test_annotations_name_files_from_the_repositorys_root(weak_report, cli, tmp_path):
    (tmp_path / "report.json").write_text(json.dumps(weak_report))
    output = cli("report", tmp_path, "--annotations", "github", GITHUB_WORKSPACE=str(ROOT.parent)).stdout
    assert {(ROOT.parent / name).resolve() for name in re.findall("file=(.*?),", output)} == {
        SOFTMAX / "block.cu",
        SOFTMAX / "row.py",
    }


def test_a_report_names_no_path_of_this_machine_and_its_command_repeats_it(
    write, softmax, cli, tmp_path, monkeypatch
):
    text = "import torch\ndef check(kernel):\n    x = torch.randn(3, 200)\n"
    checker = write(
        "a b/checker.py",
        text + "    assert torch.allclose(kernel(x), x.softmax(-1)), (__file__, torch.__file__)",
    )
    monkeypatch.chdir(tmp_path)
    options = {"rule": "capped-tile", "sample": 1, "seed": 3, "explain": False, "device": "cpu"}
    report = mutkern.run_audit(checker, softmax, out="first", **options)
    for file in ("report.json", "report.html"):
        assert not re.search(f"{tmp_path}|site-packages|{Path.home()}/", Path("first", file).read_text())
    assert report["mutants"][0]["reason"].endswith("('checker.py', '__init__.py')")
    assert cli(*shlex.split(report["provenance"]["command"])[1:]).exit_code == 0
    assert json.loads((tmp_path / "mutkern.out" / "report.json").read_text()) == report


@pytest.mark.parametrize("text", ["a / b/c", "x[i]/n/2", "</b></i>", "https://host/path/", "/* c */"])
def test_what_is_no_path_is_left_alone(text):
    assert without_paths(text) == text


def test_intervals_resample_lines_and_not_faults(weak_report):
    model = read_report(weak_report).mutants[0]

    def interval(lines, each, is_detected=lambda line: line % 2):
        statuses = {line: Status.DETECTED if is_detected(line) else Status.MISSED for line in range(lines)}
        return intervals([replace(model, line=line, status=s) for line, s in statuses.items()] * each)["all"]

    assert interval(100, 1) == interval(100, 20) == pytest.approx([40.2, 59.8], abs=1)
    assert interval(10, 50, lambda line: True) == pytest.approx([100 * 0.025**0.1, 100], abs=0.01)


def test_a_stratified_sample_gives_each_family_its_share():
    catalogue = Catalogue.load(SOFTMAX, ())
    faulty = [mutant for mutant in catalogue.mutants if not mutant.benign]
    for seed in range(5):
        chosen = [m.family for m in catalogue.select([], [], 30, seed, stratify=True) if not m.benign]
        for family in {mutant.family for mutant in faulty}:
            assert abs(chosen.count(family) - 30 * sum(m.family == family for m in faulty) / len(faulty)) <= 1


def test_a_comparisons_parts_are_written_elsewhere_too(weak_report, tmp_path, cli):
    reports = dict.fromkeys("ab", read_report(weak_report))
    output.save(compare(reports, {}, {"a": 1, "b": 1}, ""), tmp_path / "stored", reports)
    for source in ("stored", "stored/comparison.json"):
        out = tmp_path / "out" / source
        assert cli("report", tmp_path / source, "--out", out, "--format", "csv").exit_code == 0
        assert weak_report["mutants"][0]["id"] in (out / "b" / "mutants.csv").read_text()
    shutil.rmtree(tmp_path / "stored" / "a")
    result = cli("report", tmp_path / "stored", "--format", "csv")
    assert result.exit_code == 2 and "csv needs each checker's own report" in result.stderr


def test_a_comparison_accounts_for_every_variant_once(weak_report):
    first, second = [m["id"] for m in weak_report["mutants"] if m["status"] == "detected"][:2]
    skipped = {"status": "skipped", "reason": "the checker rejects the correct block.py"}
    reports = {
        "a": read_report(rescored(weak_report, **{first: skipped})),
        "b": read_report(rescored(weak_report, **{second: skipped})),
    }
    comparison = to_json(compare(reports, {}, {"a": 1, "b": 1}, ""))
    left_out = {row["why"]: row["mutants"] + row["controls"] for row in comparison["provenance"]["left_out"]}
    assert left_out["some checker has no verdict on it"] == 2 and skipped["reason"] not in left_out
    assert len(comparison["variants"]) + sum(left_out.values()) == len(entries_of(weak_report))
