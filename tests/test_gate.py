"""Thresholds, baselines, settings and --since."""

import json

import pytest
from conftest import ROOT, SOFTMAX, commit_all, edit, rescored

import mutkern
from mutkern.report.comparison import compare
from mutkern.report.reading import read_report
from mutkern.report.schema import to_json


def first(report, status, part="mutants"):
    return next(e["id"] for e in report[part] if e["status"] == status and e["family"] != "sync")


def failures(report, **gate):
    return [failure["text"] for failure in mutkern.check_gate(report, **gate)["failures"]]


def notices(report, **gate):
    return [notice["text"] for notice in mutkern.check_gate(report, **gate)["notices"]]


def silencing(report, *names):
    """The report after comments have silenced these variants."""
    change = {
        "status": "skipped",
        "reason_code": "silenced",
        "reason": "silenced by a comment: x",
        "cause": None,
    }
    sources = {file: f"{text}\n" for file, text in report["sources"].items()}
    return rescored(report | {"sources": sources}, **dict.fromkeys(names, change))


def compared(report):
    return to_json(compare(dict.fromkeys("ab", read_report(report)), {}, {"a": 1, "b": 1}, ""))


@pytest.fixture
def stored(weak_report, tmp_path):
    (tmp_path / "report.json").write_text(json.dumps(weak_report))
    return tmp_path / "report.json"


def test_a_threshold_is_exact_overall_and_for_a_family(weak_report, stored, cli):
    counted = [c for name, c in weak_report["families"].items() if name != "sync"]
    overall = 100 * sum(c["detected"] for c in counted) / sum(c["faults"] for c in counted)
    own = weak_report["families"]["precision"]
    for option, limit in (
        ("--min-detection={}", overall),
        ("--min-detection=precision={}", 100 * own["detected"] / own["faults"]),
        ("--max-false-kills=precision={}", 100 * own["false_kills"] / own["controls"]),
    ):
        codes = [
            cli("report", stored, option.format(min(max(limit + step, 0), 100))).exit_code
            for step in (-0.01, 0.01)
        ]
        assert codes == ([0, 1] if "min" in option else [1, 0]), option
    assert not failures(weak_report, min_detection={"cheat": 100}, max_false_kills={"sync": 0})


def test_a_share_given_for_a_percentage_is_pointed_out(stored, cli):
    assert "0.9 asks for 0.9%, not 90%" in cli("report", stored, "--min-detection", 0.9).stdout
    assert "NOTE" not in cli("report", stored, "--min-detection", 9).stdout


def test_the_simulated_sync_rate_is_gated_only_on_request(weak_report):
    report = rescored(
        weak_report,
        **{m["id"]: {"status": "detected"} for m in weak_report["mutants"] if m["family"] != "sync"},
    )
    assert not failures(report, min_detection=100)
    assert "detection in sync is" in failures(report, min_detection={"sync": 100})[0]


def test_an_empty_denominator_or_an_incomplete_run_never_passes(weak_report, stored, cli):
    empty = rescored(
        weak_report, **{m["id"]: {"status": "undecided", "cause": None} for m in weak_report["mutants"]}
    )
    assert failures(empty, min_detection=0) == ["there are no faults to measure detection on"]
    assert failures(empty, baseline=empty) == ["this run and the baseline have no fault in common"]
    assert "no controls in cheat" in failures(weak_report, max_false_kills={"cheat": 100})[0]
    broken = rescored(weak_report, **{first(weak_report, "missed"): {"status": "error"}})
    assert failures(weak_report, baseline=broken) == ["the baseline is of an incomplete run"]
    stored.write_text(json.dumps(broken))
    assert cli("report", stored, "--min-detection", 0).exit_code == 4 and failures(broken)


@pytest.mark.parametrize("status", ["missed", "undecided", "skipped", "equivalent", "unviable", None])
def test_a_fault_that_is_no_longer_detected_is_named(weak_report, status):
    name = first(weak_report, "detected")
    (failure,) = mutkern.check_gate(
        rescored(weak_report, **{name: {"status": status}}), baseline=weak_report
    )["failures"]
    assert (
        failure["text"].startswith(f"{name} (block.cu:") and (status or "no longer made") in failure["text"]
    )


def test_what_is_no_regression(weak_report):
    name, other = [m["id"] for m in weak_report["mutants"] if m["status"] == "detected"][:2]
    without = rescored(weak_report, **{name: {"status": None}})
    for report in (
        weak_report,
        rescored(weak_report, **{first(weak_report, "missed"): {"status": "detected"}}),
        rescored(weak_report, **{name: {"status": "duplicate", "reason": f"the same code as {other}"}}),
        without | {"sources": without["sources"] | {"block.cu": "rewritten"}},
        without | {"settings": without["settings"] | {"sample": 5}},
    ):
        assert not failures(report, baseline=weak_report)
    assert (
        "did not select 1 detected fault"
        in mutkern.check_gate(report, baseline=weak_report)["notices"][0]["text"]
    )


def test_a_new_false_kill_and_another_device_fail(weak_report):
    name = first(weak_report, "accepted", "controls")
    (failure,) = failures(rescored(weak_report, **{name: {"status": "rejected"}}), baseline=weak_report)
    assert failure.startswith(name) and failure.endswith("is a new false kill")
    on_gpu = weak_report | {
        "environment": weak_report["environment"] | {"device": "cuda", "simulated": False}
    }
    assert "from another device" in failures(weak_report, baseline=on_gpu)[0]


def test_a_checker_cannot_pass_by_rejecting_an_implementation(write, tmp_path, cli):
    text = "import torch\ndef check(kernel, original):\n    x = torch.randn(3, 200)\n    y = original(x)\n"
    checker = write("checker.py", text + "    return torch.allclose(kernel(x), y)")
    words = [
        "audit",
        checker,
        "--corpus",
        SOFTMAX,
        "--rule",
        "wrong-exp-base",
        "--device",
        "cpu",
        "--out",
        tmp_path,
    ]
    assert cli(*words, "--min-detection", 100).exit_code == 0
    # Only the CUDA kernel's running maximum starts above this.
    edit(
        checker, "    return", "    if kernel(torch.full((1, 1), -3.3e38)).isnan(): return False\n    return"
    )
    result = cli(*words, "--min-detection", 100, "--baseline", tmp_path / "report.json")
    assert result.exit_code == 1 and "which leaves 2 faults unjudged" in result.stdout
    assert result.stdout.count("was detected, and now is skipped") == 2


@pytest.mark.parametrize(("answer", "verb"), [("kernel(x) is None", "rejects"), ("True", "never calls")])
def test_nor_can_it_in_a_comparison(write, answer, verb):
    text = "import torch\ndef check(kernel, original):\n    x = torch.randn(3, 200)\n"
    text += f"    if original(torch.full((1, 1), -3.3e38)).isnan(): return {answer}\n"
    checker = write("picky.py", f"{text}    return torch.allclose(kernel(x), original(x))")
    options = {"rule": "wrong-exp-base", "device": "cpu", "explain": False}
    comparison = mutkern.compare_checkers(["kernelbench", checker], SOFTMAX, **options)
    complaint = f"picky: the checker {verb} the correct block.py, which leaves 2 faults unjudged"
    assert failures(comparison, min_detection=100) == [complaint]
    assert complaint in failures(comparison, max_false_kills=100)


def test_a_rejected_original_fails_a_gate_though_none_of_its_faults_was_selected(weak_report):
    first, *others = weak_report["originals"]
    report = weak_report | {"originals": [first | {"status": "rejected"}, *others]}
    for gate in ({"min_detection": 0}, {"max_false_kills": 100}):
        assert failures(report, **gate) == [f"the checker rejects the correct {first['file']}"]


def test_an_original_that_is_never_called_fails_a_gate_though_none_of_its_faults_was_selected(write):
    text = "import torch\ndef check(kernel, original):\n    x = torch.randn(3, 200)\n"
    text += "    if original(torch.full((1, 1), -3.3e38)).isnan(): return True\n"
    checker = write("lazy.py", f"{text}    return torch.allclose(kernel(x), original(x))")
    report = mutkern.run_audit(checker, SOFTMAX, rule="capped-tile", device="cpu", explain=False)
    assert {m["status"] for m in report["mutants"]} <= {"detected", "missed"}
    complaint = "the checker never calls the correct block.py"
    assert failures(report, min_detection=0) == [complaint]
    assert failures(compared(report), min_detection=0) == [f"a: {complaint}", f"b: {complaint}"]
    earlier = report | {"originals": [original | {"status": "accepted"} for original in report["originals"]]}
    assert failures(report, baseline=earlier) == ["the checker no longer calls the correct block.py"]
    assert not failures(report, baseline=report)


def test_silenced_mutants_are_shown_with_every_rate(weak_report, stored, cli, tmp_path):
    missed = [mutant["id"] for mutant in weak_report["mutants"] if mutant["status"] == "missed"]
    report = silencing(weak_report, *missed, first(weak_report, "rejected", "controls"))
    stored.write_text(json.dumps(report))
    both = f"{len(missed)} mutants and 1 control"
    result = cli("report", stored, "--min-detection", 100, "--format", "badge", "--format", "markdown")
    assert result.exit_code == 0 and f"NOTE: comments silence {both}" in result.stdout
    for text in (result.stdout, *((tmp_path / name).read_text() for name in ("report.md", "report.html"))):
        assert f"controls; {both} silenced." in text and f"in no rate: {both}" in text
    badge = (tmp_path / "badge.svg").read_text()
    assert f"100.0%, {len(missed)} silenced" in badge and "#1a7f37" not in badge
    comparison = compared(report)
    for each in (comparison, {key: value for key, value in comparison.items() if key != "silenced"}):
        mutkern.write_report(each, tmp_path, ["html", "markdown"])
        assert all(both in (tmp_path / name).read_text() for name in ("comparison.md", "comparison.html"))


def test_a_suite_shows_silenced_mutants_with_its_rates(softmax, cli, tmp_path):
    edit(softmax / "block.cu", "/ total;", "/ total;  // mutkern: skip wrong-exp-base -- tested elsewhere")
    options = ["--rule", "wrong-exp-base", "--score", "none", "--device", "cpu", "--out", tmp_path / "suite"]
    assert "in no rate: 1 mutant." in cli("suite", "--corpus", softmax, *options).stdout


@pytest.mark.parametrize(
    ("status", "part"), [("missed", "mutants"), ("detected", "mutants"), ("rejected", "controls")]
)
def test_a_new_silence_fails_against_a_baseline_unless_it_is_allowed(weak_report, stored, cli, status, part):
    report = silencing(weak_report, name := first(weak_report, status, part))
    (failure,) = failures(report, baseline=weak_report)
    assert failure.startswith(name) and f"was {status}, and now is silenced" in failure
    assert "is new, and is" in failures(report, baseline=rescored(weak_report, **{name: {"status": None}}))[0]
    assert notices(report, baseline=weak_report, allow_new_silences=True)[0].startswith(name)
    (new := stored.with_name("new.json")).write_text(json.dumps(report))
    assert cli("report", new, "--baseline", stored, "--allow-new-silences").exit_code == 0
    assert not failures(silencing(report), baseline=report)
    assert not failures(report, baseline=rescored(report, **{name: {"status": None}}))


@pytest.mark.parametrize(
    "more", [{}, {"sample": 5}, {"shard": [1, 2]}, {"mutate": ["block.cu"], "sample": 5, "since": "HEAD"}]
)
def test_a_file_that_is_no_longer_audited_fails_against_a_baseline(weak_report, more):
    gone = {m["id"]: {"status": None} for m in weak_report["mutants"] if m["file"] == "row.py"}
    gone |= {c["id"]: {"status": None} for c in weak_report["controls"] + weak_report["excluded_controls"]}
    report = rescored(weak_report, **gone)
    del report["sources"]["row.py"]
    report["settings"] |= more
    report["since"] = {"commit": "0", "everything": None} if "since" in more else None
    (failure,) = failures(report, baseline=weak_report)
    assert failure.startswith("row.py is no longer audited")


def test_a_baseline_that_covers_a_part_of_the_run_gets_a_notice(weak_report):
    kept = first(weak_report, "detected")
    others = {m["id"]: {"status": None} for m in weak_report["mutants"] if m["id"] != kept}
    faults = sum(counts["faults"] for counts in weak_report["families"].values())
    (notice,) = notices(weak_report, baseline=rescored(weak_report, **others))
    assert f"covers only 1 of this run's {faults} faults" in notice


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("min-detektion = 5", "unknown key `min-detektion`; did you mean `min-detection`?"),
        ("sample = 1.5", "`sample`: '1.5' is not a valid integer"),
        ("device = 'gpu'", "`device`: 'gpu' is not one of"),
        ("explain = 'no'", "`explain` must be true or false"),
        ("corpus = ['a', 'b']", "`corpus` takes one text or number"),
        ("min-detection = {precison = 5}", "there is no family 'precison'"),
        ("min-detection = 120", "from 0 to 100"),
        ("min-detection = 90\nmin_detection = 5", "`min-detection` is set twice"),
        ("min-detection = [120, 5]", "from 0 to 100"),
        ("baseline = ['a.json', 'b.json']", "only one baseline"),
        ("sample =", "pyproject.toml: Invalid value"),
    ],
)
def test_a_bad_setting_is_named(write, cli, monkeypatch, line, message):
    monkeypatch.chdir(write("pyproject.toml", f"[tool.mutkern]\n{line}\n").parent)
    result = cli("audit", "strict", "--corpus", "kda")
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize(
    "heading",
    [
        *("[mutkern]", "[[mutkern]]", "[[tool.mutkern]]", "[[tool]]\n[tool.mutkern]", '["tool.mutkern"]'),
        *("[tools.mutkern]", "[tool.MutKern]", "[tool.mutkren]", "[tool.mutkern]\n[mutkern]"),
    ],
)
def test_settings_under_a_wrong_heading_are_refused(write, stored, cli, monkeypatch, heading):
    monkeypatch.chdir(write("pyproject.toml", f"{heading}\nmin-detection = 100\n").parent)
    result = cli("report", stored)
    assert result.exit_code == 2 and "[tool.mutkern]" in result.stderr


def test_other_mentions_of_mutkern_are_no_settings(write, stored, cli, monkeypatch):
    text = "[dependency-groups]\nmutkern = ['mutkern', {include-group = 'a'}]\n[tool.mutmut]\ntimeout = 1\n"
    monkeypatch.chdir(write("pyproject.toml", text + "[tool.uv.sources]\nmutkern = {path = '.'}").parent)
    assert cli("report", stored).exit_code == 0


@pytest.mark.parametrize(
    ("option", "strict", "loose"), [("--min-detection", "100", "all=0"), ("--max-false-kills", "0", "100")]
)
def test_each_of_two_thresholds_for_one_rate_must_hold(stored, cli, option, strict, loose):
    for one, other, code in ((strict, loose, 1), (loose, strict, 1), (loose, loose, 0)):
        assert cli("report", stored, option, one, option, other).exit_code == code


def test_settings_and_since_in_a_repository(softmax, write, cli, tmp_path, monkeypatch):
    def audit(*words):
        result = cli("audit", *words)
        report = json.loads((tmp_path / "out" / "report.json").read_text())
        return result, {(m["file"], m["line"]) for m in report["mutants"]}

    helper = write("checks/limits.py", "TOLERANCE = 1e-5\n")
    write(
        "checks/checker.py",
        """
        import importlib, torch

        def check(kernel):
            x = torch.randn(3, 200)
            return torch.allclose(kernel(x), x.softmax(-1), rtol=importlib.import_module("limits").TOLERANCE)
        """,
    )
    write(
        "pyproject.toml",
        """
        [tool.mutkern]
        checker = "checks/checker.py"
        corpus = "my corpus"
        rule = ["wrong-exp-base"]
        out = "out"
        device = "cpu"
        explain = false
        min_detection = { arithmetic = 100 }
        """,
    )
    commit_all(tmp_path)
    monkeypatch.chdir(tmp_path / "checks")
    result, everything = audit()
    assert result.exit_code == 0 and "Gate passed" in result.stdout and len(everything) == 3
    assert len(cli("list").stdout.splitlines()) > 100
    (tmp_path / "out" / "report.json").rename(baseline := tmp_path / "baseline.json")

    result, places = audit("--since", "HEAD", "--baseline", baseline)
    assert (result.exit_code, places) == (0, set()) and "NOTE: there are no faults" in result.stdout
    edit(softmax / "block.cu", "// One block", "// Made anew.\n// One block")
    edit(softmax / "block.cu", "y[i] = expf", "y[i] =  expf")
    result, places = audit("--since", "HEAD", "--baseline", baseline)
    assert (result.exit_code, places) == (0, {("block.cu", 24)})

    edit(tmp_path / "pyproject.toml", "explain = false", "explain = false\nseed = 0")
    result, places = audit("--since", "HEAD")
    assert len(places) == 3 and "pyproject.toml has changed since HEAD" in result.stdout

    helper.write_text("TOLERANCE = 1e5\n")
    result, places = audit("--since", "HEAD", "--baseline", baseline)
    assert (result.exit_code, len(places)) == (1, 3) and "limits.py has changed since HEAD" in result.stdout
    assert result.stdout.count("was detected, and now is missed") == 3
    assert "no such commit" in cli("audit", "--since=--output=x").stderr


def test_a_report_from_before_provenance_still_opens(cli, tmp_path, weak_report):
    old = ROOT / "tests" / "recorded" / "early_report.json"
    result = cli(
        "report", old, "--out", tmp_path, "--baseline", old, "--format", "junit", "--format", "markdown"
    )
    assert result.exit_code == 0 and "Detected 1 of 4 faults" in (tmp_path / "report.html").read_text()
