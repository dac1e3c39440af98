"""The terminal, the Markdown and the page show whatever a report holds, whichever kind of audit made it."""

import html
import json

import pytest
from conftest import ROOT, entries_of

import mutkern
from mutkern.model import Aspect, Cause, Reason, Status, Symptom
from mutkern.report import schema, scores
from mutkern.report.odds import odds
from mutkern.report.reading import read_report

RELEASED = ROOT / "tests" / "recorded" / "released" / "0a49940"


@pytest.fixture
def show(cli, tmp_path):
    """Returns the terminal's text, the Markdown and the page, each with single spaces and no escapes."""

    def show(report):
        (tmp_path / "report.json").write_text(json.dumps(schema.to_json(report)))
        result = cli("report", tmp_path, "--verbose", "--format", "markdown")
        assert result.exit_code == 0, result.stderr
        markdown, page = ((tmp_path / name).read_text() for name in ("report.md", "report.html"))
        return [
            " ".join(text.split())
            for text in (result.stdout, markdown.replace("\\", ""), html.unescape(page))
        ]

    return show


@pytest.fixture
def library():
    """A stored library report, with all that such a report can also hold. It has 6 detected faults of 11."""
    report = read_report(RELEASED / "library")
    report.settings.precision, report.settings.repeats = "bfloat16", 10
    fields = {"problem": "ops", "file": "norms/ops.py", "runs": 10, "rejections": 0, "inputs_vary": True}
    report.originals = [schema.Original(**fields, status=Status.ACCEPTED, error=1e-6)]
    dims = {"x.shape[0]": schema.DimCoverage(reached=[4, 8], legal="not declared")}
    x = {
        "reached": [-2, 3],
        "legal": "not declared",
        "strided": False,
        "may_be_strided": False,
        "outside": None,
    }
    tensors = {"x": schema.TensorCoverage(**x)}
    report.coverage = [
        schema.Coverage(problem=name, dims=dims, tensors=tensors) for name in ("norm", "scale")
    ]
    for mutant in report.mutants:
        if mutant.status is Status.DETECTED:
            mutant.severity, mutant.repeats = 0.5, odds(10, 10)
        if mutant.cause is Cause.TOLERANCE:
            mutant.error, mutant.exposed, mutant.repeats = 1e-4, Symptom.WRONG_VALUES, odds(3, 10)
    return scores.assemble(report, report.entries)


def test_a_librarys_report_shows_all_that_a_corpus_report_does(library, show):
    terminal, _, page = texts = show(library)
    for text in texts:
        assert "precision of bfloat16" in text and "Tests: 4 of 4 reach" in text
        assert "37.5% to 54.5%" in text and "1 of 7 verdicts varied" in text and "3 of 10" in text
        assert "Compare with the unchanged kernel at rtol = atol =" in text and "float64" not in text
    for text in (terminal, page):
        assert "x.shape[0]" in text and "4, 8" in text and "Safe window for ops" in text
    assert "detected undecided rate severe controls" in terminal and "[tolerance]" in terminal
    assert "severe faults" in page and "Within the legal range" not in page


def test_columns_without_data_are_left_out(show):
    corpus, library = (show(read_report(RELEASED / name)) for name in ("audit", "library"))
    assert "detected rate severe rate controls" in corpus[0] and "Within the legal range" in corpus[2]
    assert "detected undecided rate controls" in library[0] and "severe faults" not in library[2]
    assert not any("verdicts varied" in text for text in (*corpus, *library))


@pytest.mark.parametrize("aspect", [Aspect.NONE, Aspect.WRITES])
def test_findings_that_differ_only_in_their_function_name_it(library, aspect):
    misses = [mutant for mutant in library.mutants if mutant.status is Status.MISSED]
    for index, miss in enumerate(misses):
        miss.cause = Cause.MEMORY
        miss.explanation = schema.Explanation(aspect=aspect, subject=f"f{index % 2}", needs=None, also=[])
    first, second = scores.assemble(library, library.entries).findings
    assert (first.faults, second.faults) == (3, 2) and "f0" in first.text and "f1" in second.text


def test_reading_adds_the_reason_codes_and_changes_nothing_else():
    codes = set()
    for name in ("audit", "unjudged", "library", "shard-1"):
        stored = json.loads((RELEASED / name / "report.json").read_text())
        upgraded = schema.to_json(read_report(stored))
        ids = {entry["id"] for entry in entries_of(stored)}
        for entry in entries_of(upgraded):
            code, duplicate_of = entry.pop("reason_code"), entry.pop("duplicate_of")
            assert (code is None) == (entry["status"] in ("detected", "missed", "accepted", "rejected"))
            assert (duplicate_of in ids) == (entry["status"] == "duplicate")
            codes.add(code)
        assert upgraded == stored
    assert codes >= {Reason.SAME_AS_VARIANT, Reason.ORIGINAL_REJECTED, Reason.UNREACHED, Reason.NO_WITNESS}


def test_a_gate_does_not_depend_on_the_wording_of_reasons():
    report = read_report(RELEASED / "unjudged")
    for entry in report.entries:
        entry.reason = entry.reason and "other words"
    (failure,) = mutkern.check_gate(schema.to_json(report), min_detection=2)["failures"]
    assert failure["text"].startswith("other words, which leaves")
