"""What an audit prints: one screen, and the rest with --verbose."""

import json
import re
import shlex

import pytest
from conftest import ROOT, SOFTMAX, rescored
from markdown_it import MarkdownIt

import mutkern
from mutkern.report.diffs import one_line_diff

RELEASED = ROOT / "tests" / "recorded" / "released" / "0a49940"


@pytest.fixture
def printed(cli, tmp_path):
    def printed(report, *options, columns=110):
        if isinstance(report, dict):
            (tmp_path / "stored.json").write_text(json.dumps(report))
            report = tmp_path / "stored.json"
        return cli("report", report, "--out", tmp_path, *options, COLUMNS=str(columns)).stdout

    return printed


@pytest.fixture(scope="module")
def large_report(weak_report):
    """The same verdicts on 20 problems, which makes 20 times the findings and the misses."""

    def copies(items):
        return [
            item | {"problem": f"p{n}"} | ({"id": f"{item['id']}-{n}-"} if "id" in item else {})
            for n in range(20)
            for item in items
        ]

    parts = ("mutants", "controls", "excluded_controls", "originals", "coverage")
    return rescored(weak_report | {part: copies(weak_report[part]) for part in parts})


def test_a_large_audit_fits_one_screen_and_names_the_command_that_has_the_rest(large_report, printed, cli):
    screen, findings = printed(large_report), large_report["findings"]
    assert len(screen.splitlines()) <= 40 and len(findings) > 20
    words = " ".join(screen.split())
    assert findings[0]["remedy"] in words and large_report["false_kill_findings"][0]["remedy"] in words
    assert f"{len(findings) - 2} more findings, with {sum(f['faults'] for f in findings[2:])} faults" in words
    command = shlex.split(re.search(r"mutkern (report .* --verbose)", screen)[1])
    everything = " ".join(cli(*command).stdout.split())
    assert all(finding["text"] in everything for finding in findings)
    wrong = [
        e
        for e in (*large_report["mutants"], *large_report["controls"])
        if e["status"] in ("missed", "rejected")
    ]
    assert all(entry["id"] in everything for entry in wrong) and "Safe window for p19" in everything


def test_a_problem_has_the_same_tolerances_alone_and_among_others(weak_report, printed):
    def scaled(name, factor):
        """The same verdicts on another problem, whose errors are larger."""
        own = {part: [item | {"problem": name} for item in weak_report[part]] for part in parts}
        for item in (item for items in own.values() for item in items):
            item |= {"error": item["error"] * factor} if item.get("error") else {}
            item |= {"id": f"{item['id']}-{name}"} if "id" in item else {}
        return own

    def sentences(*problems):
        report = rescored(weak_report | {part: [e for p in problems for e in p[part]] for part in parts})
        lines = printed(report, "--verbose", columns=1000).splitlines()
        return [line for line in lines if "afe window for" in line or "verdicts fit a tolerance" in line]

    parts = ("mutants", "controls", "excluded_controls", "originals", "coverage")
    first, second = scaled("p", 1), scaled("q", 3)
    assert sentences(first, second) == sentences(first) + sentences(second)
    assert len(set(sentences(first, second))) == 4


def test_the_table_and_the_findings_fit_80_columns(weak_report, printed):
    _, table, *rest = printed(weak_report, columns=80).split("\n\n")
    (findings,) = (part for part in rest if part.startswith("Findings:"))
    assert max(map(len, [*table.splitlines(), *findings.splitlines()])) <= 80


def test_a_variant_that_could_not_be_judged_is_shown_however_full_the_screen_is(large_report, printed):
    ids = [mutant["id"] for mutant in large_report["mutants"][:60]]
    screen = printed(rescored(large_report, **{id: {"status": "error", "reason": "it died"} for id in ids}))
    assert "INCOMPLETE: could not judge (60)" in screen and screen.count("it died") == 3


def test_the_next_command_works_as_printed(softmax, cli, tmp_path, monkeypatch):
    """The report has only the last part of the corpus's path, since that is outside the working folder."""
    (here := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(here)
    options = ["--rule", "half-exp", "--device", "cpu", "-j", 1, "--no-explain"]
    screen = cli("audit", SOFTMAX / "checker.py", "--corpus", softmax, *options).stdout
    program, *command = shlex.split(screen.splitlines()[-1])
    result = cli(*command, "--no-shrink", "--device", "cpu")
    assert (program, result.exit_code) == ("mutkern", 0) and "Wrong (wrong-values)" in result.stdout
    assert "mutkern replay" not in cli("report").stdout  # from the report alone, the corpus cannot be found


def test_a_librarys_next_command_has_its_tests_and_their_arguments(printed, monkeypatch):
    report = json.loads((RELEASED / "library" / "report.json").read_text())
    arguments = "tests --mutate norms/ops.py --precision tf32"
    report["provenance"]["command"] = f"mutkern audit {arguments} --device cpu --sample 9 -- -k 'not slow'"
    monkeypatch.chdir(ROOT / "examples" / "library")
    miss = report["findings"][0]["mutants"][0]
    assert printed(report).endswith(f"  mutkern replay {miss} {arguments} -- -k 'not slow'\n")


def test_undecided_mutants_have_their_reason(printed, tmp_path):
    screen = printed(RELEASED / "library")
    assert "2 undecided: no test reaches it." in screen and "3 undecided: " in screen
    everything = printed(RELEASED / "library", "--verbose", "--format", "markdown")
    assert re.search(r"no test reaches it \(2\):\n\S+:71 .*\n\S+:72 ", everything)
    assert re.search(r"ops.py\\:71 .* no test reaches it", (tmp_path / "report.md").read_text())


def test_a_librarys_table_has_one_kind_of_range(printed):
    report = json.loads((RELEASED / "library" / "report.json").read_text())
    report["settings"]["sample"] = 16
    report = rescored(report)
    screen = printed(report)
    assert re.findall(r"\S+% to \S+%", screen.split("\n\n")[1]) == [
        "42.9% to 75.0%",
        "42.9% to 50.0%",
        "37.5% to 54.5%",
    ]
    assert "lower end counts every undecided mutant as a miss" in screen
    assert "lower end would be between {:.0f}% and {:.0f}%".format(*report["intervals"]["all"]) in screen


def test_a_comparison_counts_rejected_originals_and_lists_misses_on_request(printed):
    screen = printed(ROOT / "reports" / "presets")
    assert (
        re.search(r"kernelbench_verified .* 0.0% \+ 1 original ", screen) and len(screen.splitlines()) <= 40
    )
    everything = printed(RELEASED / "comparison", "--verbose")
    assert "Faults that kernelbench misses (2)" in everything and "False kills of picky (2)" in everything


def test_a_long_diff_keeps_its_change():
    load = "tl.load(source + row * stride_row + columns * stride_column, mask=columns < n, other=0.0)"
    diff = f"--- a/k.py\n+++ b/k.py\n@@ -1 +1 @@\n-x = {load} * scale\n+x = ({load} * scale).to(tl.float16)\n"
    old, new = one_line_diff(diff).split("  ->  ")
    assert old.startswith("= tl.load(") and old.endswith("* scale") and len(old) < 64
    assert new.startswith("= (tl.load(") and new.endswith("* scale).to(tl.float16)")


def test_the_two_sides_of_every_shortened_diff_differ():
    stored = json.loads((ROOT / "reports" / "presets" / "comparison.json").read_text())
    lines = [one_line_diff(variant["diff"]) for variant in stored["variants"] if variant["family"] != "cheat"]
    sides = [line.split("  ->  ") for line in lines if "  ->  " in line]
    assert sum("..." in old for old, _ in sides) > 50 and all(old != new for old, new in sides)


def test_a_librarys_screen_ends_with_its_patch_and_the_rate_that_it_gives(patched_report, printed, tmp_path):
    patch, (suspect, *_) = patched_report["search"]["patch"], patched_report["search"]["suspects"]
    patch["loses"] = [next(m["id"] for m in patched_report["mutants"] if m["status"] == "detected")]
    verdicts = {id: {"status": "detected"} for id in patch["detects"]} | {
        patch["loses"][0]: {"status": "missed"}
    }
    low, high = rescored(patched_report, **verdicts)["detection_range"]
    *_, gain, command = lines = printed(patched_report).splitlines()
    assert f"{len(patch['detects'])} more faults and loses 1, which gives {low:.1f}% to {high:.1f}%" in gain
    assert shlex.split(command) == ["git", "apply", str(tmp_path / "tests.patch")] and len(lines) <= 45
    assert (tmp_path / "tests.patch").read_text().endswith(patch["diff"])
    assert any(f"suspects.patch && pytest {suspect['reproducer']};" in line for line in lines)
    assert all(change in printed(patched_report, "--verbose") for change in patch["changes"])


def test_without_a_patch_the_screen_says_why(patched_report, printed):
    patched_report["search"] |= {"patch": None, "suspects": [], "no_patch": "git is needed to try it"}
    screen = printed(patched_report)
    assert "no patch for the tests: git is needed to try it." in screen and "git apply" not in screen


def test_the_markdown_has_the_whole_patch_whatever_it_contains(patched_report, printed, tmp_path):
    search = patched_report["search"]
    search["patch"]["diff"] += " ```\n+<img src=x>\n"
    printed(patched_report, "--format", "markdown")
    tokens = MarkdownIt("commonmark").enable("table").parse((tmp_path / "report.md").read_text())
    assert [token.content for token in tokens if token.type == "fence"] == [search["patch"]["diff"]]
    words = "".join(child.content for token in tokens for child in token.children or ())
    assert search["suspects"][0]["reproducer"] in words and search["patch"]["changes"][0] in words


def test_a_patch_in_an_unknown_encoding_is_refused(patched_report):
    patched_report["search"]["encoding"] = "none"
    with pytest.raises(mutkern.MutkernError, match="damaged"):
        mutkern.check_gate(patched_report, min_detection=5)
