"""Launch code in other files, and optional arguments, in drafts and in reports."""

import shutil

import pytest
from conftest import statuses

import mutkern
from mutkern.report import advice
from mutkern.report.reading import read_report

KERNELS = """import triton
import triton.language as tl


@triton.jit
def running_sum(x, y, bounds, length, PACKED: tl.constexpr):
    start, end = 0, length
    if PACKED:
        start = tl.load(bounds + tl.program_id(0))
        end = tl.load(bounds + tl.program_id(0) + 1)
    state = 0.0
    for t in range(start, end):
        state = 0.5 * state + tl.load(x + t)
        tl.store(y + t, state)
"""
LAYER = """import torch
from kernels import running_sum


def scan(x, cu_seqlens=None):
    y = torch.empty_like(x)
    sequences = 1 if cu_seqlens is None else len(cu_seqlens) - 1
    running_sum[(sequences,)](x, y, cu_seqlens, len(x), PACKED=cu_seqlens is not None)
    return y


def layer(x, cu_seqlens=None, *, copy=True):
    return scan(x.clone() if copy else x, cu_seqlens=cu_seqlens)
"""
TESTS = """import torch
from layer import layer

x = torch.ones(4, device="cuda")


def test_one_sequence():
    assert layer(x, copy=False).tolist() == [1, 1.5, 1.75, 1.875]


def test_others():
    assert layer(x, torch.tensor([0, 2, 4], dtype=torch.int32, device="cuda")).tolist() == [1, 1.5, 1, 1.5]
    assert layer(x.half()).tolist() == [1, 1.5, 1.75, 1.875]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    for name, text in {"kernels": KERNELS, "layer": LAYER, "test_layer": TESTS}.items():
        (folder / f"{name}.py").write_text(text)
    return folder


@pytest.fixture(autouse=True)
def project(folder, monkeypatch):
    monkeypatch.chdir(folder)
    yield
    shutil.rmtree(folder / "corpus", ignore_errors=True)


def test_every_kind_of_call_from_launch_code_in_another_file_is_drafted_or_named(folder):
    result = mutkern.draft_problems("test_layer.py", "kernels.py", "corpus", device="cpu", jobs=1)
    assert result["problems"] == ["corpus/scan/problem.py", "corpus/scan_with_cu_seqlens/problem.py"]
    assert list(result["left_out"]) == ["1 of the 2 calls of scan"]
    assert 'Tensor("B", Offsets("A")' in (folder / result["problems"][1]).read_text()
    options = {"rule": "gain-error", "device": "cpu", "jobs": 1}
    report = mutkern.run_audit("strict", "corpus/scan_with_cu_seqlens", **options)
    assert statuses(report) == {(14, "gain-error"): "detected"}


def test_the_report_says_that_no_test_passes_an_argument(write_rule, folder):
    pattern = ("scan($x, cu_seqlens=cu_seqlens)", "scan($x)")
    example = '["scan(x, cu_seqlens=cu_seqlens)", "scan(x)"]'
    rules = write_rule("boundary/unforwarded", *pattern, example, language="python")
    options = {"rules": rules, "rule": "unforwarded", "device": "cpu", "jobs": 1, "out": folder / "out"}
    report = mutkern.audit_library("test_layer.py::test_one_sequence", "layer.py", variations=0, **options)
    ((status, reason),) = ((mutant["status"], mutant["reason"]) for mutant in report["mutants"])
    assert (status, reason) == ("undecided", "no test passes cu_seqlens to layer")
    (warning,) = advice.warnings(read_report(folder / "out" / "report.json"))
    assert "no test passes cu_seqlens to scan, cu_seqlens to layer." in warning
