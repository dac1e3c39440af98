"""The code that the manual shows is the code that runs."""

import csv
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys

import pins
import pytest
from conftest import ROOT

import mutkern

README = (ROOT / "README.md").read_text()


def first_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)[1]


@pytest.mark.parametrize(
    ("page", "language", "file"),
    [
        ("checkers.md", "python", "examples/softmax/checker.py"),
        ("problems.md", "python", "examples/softmax/problem.py"),
        ("timers.md", "toml", "rules/timer/side-stream.toml"),
        ("rules.md", "toml", "rules/precision/split-exp.toml"),
    ],
)
def test_a_page_shows_the_real_file(page, language, file):
    assert first_block(page, language) == (ROOT / file).read_text()


def test_the_api_example_runs(monkeypatch):
    monkeypatch.chdir(ROOT)
    names = {}
    exec(first_block("report.md", "python"), names)
    assert names["report"]["complete"]


def test_every_public_name_exists_and_is_documented():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    for name in mutkern.__all__:
        assert getattr(mutkern, name).__doc__
        assert re.search(rf"\b{name}[(`]", manual), name


@pytest.mark.parametrize("page", ["add-a-rule.md", "add-a-problem.md"])
def test_a_tutorial_gives_the_output_that_it_shows(page, write, command, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    blocks = re.findall(r"(?:`(\S+)`:\n\n)?```(\w+)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    assert sum(language == "console" for _, language, _ in blocks) >= 2
    for file, language, text in blocks:
        if language != "console":
            write(file, text)
            continue
        call, *shown = text.splitlines()
        result = command(*shlex.split(call.removeprefix("$ mutkern")))
        assert result.returncode == 0, result.stderr
        assert [line for line in shown if line not in ("...", *result.stdout.splitlines())] == [], (
            result.stdout
        )


def test_the_walk_through_takes_a_library_from_audit_to_patch_to_gate(command, tmp_path):
    shutil.copytree(ROOT / "examples" / "library", tmp_path, dirs_exist_ok=True)
    part = (ROOT / "docs" / "walk-through.md").read_text().partition("## A library's tests")[2]
    audit, apply, gate = (block.splitlines() for block in re.findall(r"```console\n\$ (.*?)```", part, re.S))
    for call, *shown in (audit, apply, gate):
        program, *words = shlex.split(call)
        if program == "git":
            subprocess.run([program, *words], cwd=tmp_path, check=True)
            continue
        result = command(*words)
        assert result.returncode == 0, result.stderr
        printed = " ".join(result.stdout.split())  # where a line wraps depends on the terminal
        assert [line for line in shown if line != "..." and line.strip() not in printed] == [], result.stdout


def test_the_catalogue_is_up_to_date():
    """If this fails, run `python docs/catalogue.py`."""
    assert (
        runpy.run_path(str(ROOT / "docs" / "catalogue.py"))["page"]()
        == (ROOT / "docs" / "catalogue.md").read_text()
    )


def test_the_published_scores_are_those_of_the_stored_verdicts(tmp_path):
    folder = ROOT / "reports" / "presets"
    # Reading it refuses counts that do not add up.
    mutkern.write_report(folder / "comparison.json", tmp_path, "markdown")
    assert (tmp_path / "comparison.md").read_text() == (folder / "comparison.md").read_text()
    stored = json.loads((folder / "comparison.json").read_text())
    assert stored["complete"] and not stored["environment"]["simulated"]
    assert {c["name"] for c in stored["checkers"]} == {p.stem for p in (ROOT / "oracles").glob("[!_]*.py")}
    faults = [variant for variant in stored["variants"] if not variant["benign"]]
    page = (folder.parent / "README.md").read_text()
    assert f"{len(faults):,} faults and {len(stored['variants']) - len(faults)} controls" in page
    for family in ("all", "arithmetic", "precision"):
        own = [fault for fault in faults if family in ("all", fault["family"])]
        today, earlier = (
            f"{sum(name not in fault['rejected_by'] for fault in own) / len(own):.1%}"
            for name in ("kernelbench", "kernelbench_legacy")
        )
        assert re.search(rf"\| {family} \| \S+ \| {today} \| .* \| {earlier} \|", page)


def test_the_readme_shows_the_pinned_demo():
    def rate(part, whole):
        return f"{part / whole:.1%}" if whole else "-"

    demo = pins.pinned("demo")
    families = demo["families"]
    families["all"] = {key: sum(row[key] for row in families.values()) for key in families["sync"]}
    expected = {
        name: f"{n['faults']} {n['detected']} {rate(n['detected'], n['faults'])} "
        f"{n['severe_faults']} {rate(n['severe_detected'], n['severe_faults'])} "
        f"{n['controls']} {n['false_kills']} {rate(n['false_kills'], n['controls'])}".split()
        for name, n in families.items()
    }
    rows = map(str.split, re.search(r"```text\n(family.*?)```", README, re.S)[1].splitlines()[2:])
    assert {name.removesuffix("*"): cells for name, *cells in rows} == expected
    replayed = re.search(r"mutkern replay (\S+)", README)[1]
    (verdict,) = (line for name, line in demo["verdicts"].items() if replayed in name)
    assert {"missed", "non-finite", "values"} <= set(verdict.split())


def test_the_readme_quotes_the_catalogue_and_the_stored_scores():
    totals = re.search(r"\| All (\d+) .* (\d+) \| (\d+) \|\n", (ROOT / "docs" / "catalogue.md").read_text())
    assert "{} operators, with {:,} faults and {:,} controls".format(*map(int, totals.groups())) in README
    stored = json.loads((ROOT / "reports" / "presets" / "comparison.json").read_text())
    faults = [variant for variant in stored["variants"] if not variant["benign"]]
    rates = {
        name: sum(name in fault["rejected_by"] for fault in faults) / len(faults)
        for name in {checker["name"] for checker in stored["checkers"]} - {"bitwise", "strict"}
    }
    assert f"{min(rates.values()):.1%} to {max(rates.values()):.1%}" in README
    assert f"KernelBench's protocol detects {rates['kernelbench']:.1%}" in README


def test_every_link_in_the_manual_has_a_target():
    def prose(page):
        return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)

    def anchors(page):
        headings = re.findall(r"^#+ (.*)", prose(page), re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in (ROOT / "README.md", ROOT / "reports" / "README.md", *(ROOT / "docs").glob("*.md")):
        without_code = re.sub(r"`[^`]*`", "", prose(page))
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", without_code):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def test_the_readme_shows_what_verify_prints(command, tmp_path):
    line, shown = re.search(r"```sh\nmutkern (verify .*)\n```\n\n```text\n([^`]*)```", README).groups()
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    result = command(*line.split(), "--device", "cpu")
    last_digits = re.compile(r"(?<=\.\d{4})\d+")  # of a random weight, which differ between processors
    assert result.returncode == 1 and last_digits.sub("", result.stdout).endswith(last_digits.sub("", shown))


def test_the_study_quotes_its_stored_counts():
    folder, scripts = ROOT / "reports" / "solutions", ROOT / "benchmarks" / "solutions"
    page = (folder / "README.md").read_text()

    def printed(script, *arguments):
        return subprocess.check_output([sys.executable, scripts / script, *arguments], text=True)

    assert printed("verdicts.py", "count", folder / "verdicts.csv") in page
    tables = printed("tables.py", folder / "audit.jsonl")
    shares = re.findall(r"[\d.]+% \(\d+ to \d+\)", page)
    assert len(shares) == 15 and all(share in tables for share in shares)
    missed = re.search(r"\| kernelbench_evaluator .*?, ([\d.]+%)", tables)[1]
    assert f"misses {missed} of the faults" in README and f"misses {missed} of the faults" in page
    rows = list(csv.DictReader((folder / "verdicts.csv").read_text().splitlines()))
    wrong, unknown = ({row["solution"] for row in rows if row["verdict"] == v} for v in ("wrong", "unknown"))
    assert f"finds {len(wrong)} wrong and cannot judge {len(unknown)}" in README
    assert f"**{len(wrong)} of {len(rows)}" in page
    labelled = csv.DictReader((folder / "wrong.csv").read_text().splitlines())
    assert {row["solution"] for row in labelled if row["sample"] == "second"} == wrong
