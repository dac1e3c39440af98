"""The code that the manual shows is the code that runs."""

import re

import pytest
from conftest import ROOT

import mutkern


def first_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)[1]


@pytest.mark.parametrize(
    ("page", "language", "file"),
    [
        ("checkers.md", "python", "examples/softmax/checker.py"),
        ("problems.md", "python", "examples/softmax/problem.py"),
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
