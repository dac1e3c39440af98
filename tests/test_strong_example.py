"""The emitted KDA checker that the walk-through shows. benchmarks/kda_checker.py tries every kernel here."""

import runpy

import pytest
from conftest import ROOT
from kda_in_pytorch import RIGHT, WRONG

CHECKER = ROOT / "examples" / "kda" / "strong" / "checker.py"


@pytest.fixture(scope="module")
def check():
    return runpy.run_path(str(CHECKER))["check"]


@pytest.mark.parametrize("name", list(RIGHT)[3::4])
def test_it_accepts_a_right_pytorch_kernel(check, name):
    check(RIGHT[name], "cpu")


@pytest.mark.parametrize("name", list(WRONG)[::3])
def test_it_rejects_a_wrong_pytorch_kernel(check, name):
    with pytest.raises(AssertionError):
        check(WRONG[name], "cpu")


def test_its_code_is_what_the_suite_emits_today():
    template = (ROOT / "mutkern" / "suite" / "template.py").read_text()
    blocks = CHECKER.read_text().partition("\nREFILLED = ")[2].strip().split("\n\n\n")[1:]
    assert len(blocks) > 10 and [block for block in blocks if block not in template] == []
