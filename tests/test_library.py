"""A library's own pytest tests as the checker."""

import inspect
import json
import os
import py_compile
import re
import runpy
import shutil
import signal
import subprocess
import sys
import time
from importlib.machinery import SourceFileLoader
from pathlib import Path

import pytest
from conftest import ROOT, commit_all, edit, snapshot, statuses

import mutkern
from mutkern.checkers.process.import_cache import cached_imports

OPS = "norms/ops.py"
RULES = [
    "drop-offset",
    "half-root",
    "drop-epsilon",
    "floor-tiles",
    "capped-tile",
    "unmasked-store",
    "exact-root",
]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """One folder for most tests, so that they share the process that has imported torch."""
    folder = tmp_path_factory.mktemp("a library") / "project"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(shutil.copytree(ROOT / "examples" / "library", folder))
        yield folder


@pytest.fixture
def library(project, monkeypatch):
    monkeypatch.chdir(project)
    yield project
    for path in project.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    shutil.copytree(ROOT / "examples" / "library", project, dirs_exist_ok=True)


def with_tests(library, text):
    head = "import pytest, torch\nfrom norms import rms_norm, scale\n"
    (library / "tests" / "test_norms.py").write_text(head + text)


def audit(device="cpu", **options):
    return mutkern.audit_library(
        "tests", OPS, device=device, **{"rule": "floor-tiles", "variations": 0, **options}
    )


@pytest.fixture(scope="module")
def report(project, device):
    before = snapshot(project)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        report = audit(device, rule=RULES)
    assert snapshot(project) == before
    return report


def test_survivors_are_missed_only_if_wrong_on_the_tests_own_calls(report):
    found = statuses(report)
    assert found[15, "drop-offset"] == found[11, "capped-tile"] == found[65, "floor-tiles"] == "detected"
    assert found[16, "half-root"] == found[27, "drop-offset"] == found[58, "unmasked-store"] == "missed"
    # Wrong on a row of zeros, on a wider row, and wherever it is used. No test shows that.
    assert found[16, "drop-epsilon"] == found[22, "capped-tile"] == found[71, "drop-offset"] == "undecided"
    assert report["complete"] and {control["status"] for control in report["controls"]} == {"accepted"}


def test_each_miss_has_its_cause(report):
    causes = {(m["line"], m["rule"]): m["cause"] for m in report["mutants"] if m["status"] == "missed"}
    assert causes[16, "half-root"] == "tolerance"
    assert causes[27, "drop-offset"] == "unchecked-output"
    assert causes[58, "unmasked-store"] == "memory"
    assert sum(finding["faults"] for finding in report["findings"]) == len(causes)


def test_the_range_counts_undecided_survivors_at_its_lower_end(report):
    detected, missed, undecided = (
        sum(m["status"] == status for m in report["mutants"])
        for status in ("detected", "missed", "undecided")
    )
    assert report["detection_range"] == [
        100 * detected / (detected + missed + undecided),
        100 * detected / (detected + missed),
    ]


def test_only_tests_that_reach_a_mutant_run_and_only_until_one_fails(report):
    runs = {(m["line"], m["rule"]): (m["tests_run"], m["test"]) for m in report["mutants"]}
    assert runs[16, "half-root"] == (3, None) and runs[27, "drop-offset"] == (1, None)
    assert runs[65, "floor-tiles"] == (1, "tests/test_norms.py::test_scale")
    assert runs[71, "drop-offset"] == (0, None)
    assert runs[15, "drop-offset"][0] < 3
    assert report["unreached_kernels"] == [{"file": OPS, "line": 70, "name": "shift_kernel"}]
    ((choice,),) = (list(own.values()) for own in report["autotune"].values())
    assert re.match("BLOCK: (128|512),", choice)


def test_remembered_sources_are_those_of_the_file_as_it_is_now(write):
    for body in ("return 1", "return 1", "x = 1\n    return x"):
        text = f"def kernel():\n    {body}\n"
        path = write("kernels.py", f"{text}\nOTHER = 2\n")
        with cached_imports():
            assert inspect.getsource(runpy.run_path(str(path))["kernel"]) == text


@pytest.mark.parametrize(
    ("state", "answer", "is_compiled"), [("good", 1, False), ("stale", 22, True), ("cut", 1, True)]
)
def test_a_package_with_good_bytecode_is_not_compiled_again(
    write, monkeypatch, tmp_path, state, answer, is_compiled
):
    monkeypatch.setenv("MUTKERN_CACHE", str(tmp_path / "cache"))
    bytecode = Path(py_compile.compile(str(path := write("package.py", "ANSWER = 1"))))
    if state == "stale":
        path.write_text("ANSWER = 22")
    elif state == "cut":
        bytecode.write_bytes(bytecode.read_bytes()[:24])
    before, names = bytecode.read_bytes(), {}
    with cached_imports():
        exec(SourceFileLoader("package", str(path)).get_code("package"), names)
    assert names["ANSWER"] == answer and bytecode.read_bytes() == before
    assert any((tmp_path / "cache").rglob("package.*.pyc")) == is_compiled


def test_a_helper_is_reached_through_the_kernels_that_call_it(library):
    (mutant,) = audit(rule="product-for-quotient")["mutants"]
    assert (mutant["line"], mutant["status"]) == (8, "detected")


def test_a_branch_that_no_test_compiles_is_no_equivalent(library):
    edit(
        library / OPS,
        "    tl.store(scales + row, scale)",
        "    if BLOCK > 4096:\n        scale = tl.rsqrt(scale)\n    tl.store(scales + row, scale)",
    )
    (mutant,) = audit(rule="half-root")["mutants"][1:]
    assert (mutant["line"], mutant["status"]) == (18, "undecided")


def test_the_result_of_a_shared_fixture_counts_for_every_test_that_uses_it(library):
    with_tests(
        library,
        """
@pytest.fixture(scope="module")
def doubled():
    return scale(torch.ones(1000, device="cuda"), 2.0)
def test_shape(doubled):
    assert doubled.shape == (1000,)
def test_values(doubled):
    assert (doubled == 2).all()
""",
    )
    assert [(m["status"], m["test"]) for m in audit()["mutants"]] == [
        ("detected", "tests/test_norms.py::test_values")
    ]


@pytest.mark.parametrize(
    ("error", "weight"), [("AttributeError", "None"), ("AssertionError", "torch.ones(9)")]
)
def test_an_error_that_a_test_provokes_on_purpose_is_not_the_mutants(library, error, weight):
    edit(library / OPS, "weight.device == x.device", "weight.shape == x.shape[1:]")
    with_tests(
        library,
        f"""
def test_a():
    with pytest.raises({error}):
        rms_norm(torch.ones(2, 64).cuda(), {weight})
    assert (scale(torch.ones(1000).cuda(), 2.0) == 2).all()
""",
    )
    assert [(m["status"], m["how"]) for m in audit()["mutants"]] == [("detected", "rejected")]


def test_an_error_that_other_code_raises_for_a_wrong_result_is_a_detection(library):
    (library / "norms" / "checks.py").write_text("def require(ok):\n    if not ok: raise ValueError('wrong')")
    test = "def test_a(): require((scale(torch.ones(1000).cuda(), 2.0) == 2).all())"
    with_tests(library, f"from norms.checks import require\n{test}")
    assert [(m["status"], m["how"]) for m in audit()["mutants"]] == [("detected", "exception")]


def test_a_mutant_that_does_not_compile_is_no_detection(library):
    edit(library / OPS, "    scale = tl.rsqrt", "    tl.static_assert(BLOCK >= 64)\n    scale = tl.rsqrt")
    with_tests(library, "def test_a(): rms_norm(torch.ones(2, 50).cuda(), torch.ones(50).cuda())")
    mutant = audit(rule="tile-rounded-down")["mutants"][0]
    assert (mutant["line"], mutant["status"]) == (11, "unviable")


@pytest.mark.parametrize(
    ("tests", "error", "message"),
    [
        (
            "@pytest.mark.skip(reason='too slow')\ndef test_a(): scale(torch.ones(9).cuda(), 2.0)",
            3,
            "every test was skipped.*too slow",
        ),
        ("def test_a(): assert 1 + 1 == 2", 3, "no test calls a kernel"),
        ("def test_a(): scale(torch.ones(9), 2.0)", 3, "no test calls a kernel"),
        (
            "def test_a(): assert scale(torch.ones(9).cuda(), 2.0).sum() == 9",
            3,
            "test_a fails on the unchanged code",
        ),
        ("import no_such_module", 2, "cannot be collected.*no_such_module"),
        ("", 2, "no tests were collected"),
        (
            "seen = []\ndef test_a(): seen.append(scale(torch.ones(9).cuda(), 2.0))\n"
            "def test_b(): assert seen + [scale(torch.ones(9).cuda(), 2.0)][:0]",
            3,
            "test_b fails on the unchanged code",
        ),
    ],
)
def test_tests_that_cannot_give_a_score_are_an_error(library, tests, error, message):
    with_tests(library, tests)
    with pytest.raises(mutkern.MutkernError, match=message) as caught:
        audit(jobs=1)
    assert caught.value.exit_code == error


def test_a_draft_problem_works_as_it_is_and_finds_more_once_widened(library, device):
    result = mutkern.draft_problems("tests", OPS, "corpus", device=device)
    assert result["problems"] == ["corpus/RmsNorm/problem.py", "corpus/scale/problem.py"]
    assert list(result["left_out"]) == ["RmsNorm.backward"]
    with pytest.raises(mutkern.MutkernError, match="may hold your edits"):
        mutkern.draft_problems("tests", OPS, "corpus", device=device)
    edit(library / "corpus" / "RmsNorm" / "problem.py", ", contiguous=True", "")
    found = audit(device, rule=["drop-epsilon", "contiguous-assumed"], corpus="corpus/RmsNorm")
    assert statuses(found) == {
        (16, "drop-epsilon"): "missed",
        (40, "contiguous-assumed"): "missed",
        (50, "contiguous-assumed"): "undecided",  # the problem has no backward pass
    }
    assert all(m["witness"] for m in found["mutants"] if m["status"] == "missed")


def test_cuda_in_a_string_and_in_a_file_is_mutated_through_cupy(example, device):
    before = snapshot(folder := example("cupy"))
    rules = ["drop-guard", "drop-term", "half-accumulator", "drop-barrier"]
    report = mutkern.audit_library(
        "tests", ["blas.py", "row_sum.cu"], rule=rules, device=device, explain=False, variations=0
    )
    found = {(m["file"], m["line"], m["rule"]): m["status"] for m in report["mutants"]}
    assert found["blas.py", 12, "drop-term"] == "detected"
    assert found["blas.py", 12, "drop-guard"] == found["row_sum.cu", 5, "half-accumulator"] == "missed"
    assert (
        found["row_sum.cu", 8, "drop-barrier"] in {"cpu": ["missed"], "cuda": ["missed", "detected"]}[device]
    )
    assert {m["language"] for m in report["mutants"]} == {"cuda"} and snapshot(folder) == before


def test_the_command_gates_on_the_lower_end_and_leaves_no_trace_even_if_interrupted(
    example, tmp_path_factory
):
    folder, home, out = example("library"), tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("out")
    edit(
        folder / "pytest.ini",
        "pythonpath",
        "addopts = -n 2 --junitxml=junit.xml\nlog_file = tests.log\npythonpath",
    )
    environment = os.environ | {
        "HOME": str(home),
        "TRITON_CACHE_DIR": str(home / "triton"),
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "",
    }
    words = [
        sys.executable,
        "-m",
        "mutkern",
        "audit",
        "tests",
        "--mutate",
        OPS,
        "--device",
        "cpu",
        "--variations=0",
        "--out",
        out,
    ]
    before, options = snapshot(folder), {"env": environment, "text": True, "stderr": subprocess.PIPE}

    with subprocess.Popen(words, **options) as process:
        assert any(line.startswith("Recording answers under") for line in process.stderr)
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 4
    assert snapshot(folder) == before

    more = ["--rule", "capped-tile", "--min-detection", "60", "--", "-k", "not scale"]
    result = subprocess.run([*words, *more], stdout=subprocess.PIPE, **options)
    assert result.returncode == 1 and "(50.0% to 100.0%)" in result.stdout
    assert re.search(r"ops.py:22 .*min\(64", result.stdout) and "scale_kernel" in result.stdout
    assert json.loads((out / "report.json").read_text())["tests"]["collected"] == 3
    assert snapshot(folder) == before and not snapshot(home)


def test_resumed_and_sharded_runs_give_the_report_of_one_run(library, tmp_path):
    options = {"rule": ["floor-tiles", "half-root", "exact-root"]}

    def interrupt(stage, done, total):
        if (stage, done) == ("Auditing", 1):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        audit(out=tmp_path / "broken", progress=interrupt, **options)
    stages = set()
    resumed = audit(
        out=tmp_path / "broken", resume=True, progress=lambda stage, *_: stages.add(stage), **options
    )
    assert "Auditing controls and a first sample" not in stages
    for index in (1, 2):
        audit(shard=(index, 2), out=tmp_path / str(index), **options)
    assert resumed == audit(**options) == mutkern.merge_shards([tmp_path / "1", tmp_path / "2"])
    edit(library / "tests" / "test_norms.py", "import torch", "import torch  # edited")
    with pytest.raises(mutkern.MutkernError, match=r"cannot resume: .*test_norms.py has changed"):
        audit(out=tmp_path / "broken", resume=True, **options)


def test_since_takes_the_changed_lines_or_all_if_the_tests_have_changed(library):
    commit_all(library)
    options = {"rule": ["floor-tiles", "half-root"], "since": "HEAD", "explain": False}
    edit(library / OPS, "tl.rsqrt(", "tl.rsqrt( ")
    assert {mutant["line"] for mutant in audit(**options)["mutants"]} == {16}
    edit(library / "pytest.ini", "[pytest]", "[pytest]\naddopts = -k 'not nothing'")
    assert {mutant["line"] for mutant in audit(**options)["mutants"]} >= {16, 65}
