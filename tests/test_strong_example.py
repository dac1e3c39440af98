"""The emitted KDA checker that the walk-through shows."""

import runpy

import pytest
from conftest import ROOT
from kda_in_pytorch import RIGHT, WRONG

from mutkern.corpus.loader import load_problem
from mutkern.suite.emit import emit_harness

CHECKER = ROOT / "examples" / "kda" / "strong" / "checker.py"
KNOWN_MISSES = {
    "output buffer shared between calls": pytest.mark.xfail(
        reason="its values are correct until the next call reuses the buffer", strict=True
    )
}


@pytest.fixture(scope="module")
def check():
    return runpy.run_path(str(CHECKER))["check"]


# A right kernel runs on every input, which takes seconds, so `make test` tries one in four.
@pytest.mark.parametrize(
    "name",
    [name if name in list(RIGHT)[3::4] else pytest.param(name, marks=pytest.mark.slow) for name in RIGHT],
)
def test_it_accepts_a_right_pytorch_kernel(check, name):
    assert check(RIGHT[name], "cpu") is not False


@pytest.mark.parametrize("name", [pytest.param(name, marks=KNOWN_MISSES.get(name, ())) for name in WRONG])
def test_it_rejects_a_wrong_pytorch_kernel(check, name):
    with pytest.raises(AssertionError):
        check(WRONG[name], "cpu")


def test_its_code_is_what_the_suite_emits_today():
    template = emit_harness(load_problem(ROOT / "corpora" / "kda"))
    blocks = CHECKER.read_text().partition("\nREFILLED = ")[2].strip().split("\n\n\n")[1:]
    assert len(blocks) > 10 and [block for block in blocks if block not in template] == []
