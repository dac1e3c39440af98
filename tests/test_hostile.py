"""Checkers that misbehave, machines that are short of something, and the limits."""

import collections

import pytest
from conftest import SOFTMAX, edit, is_running

import mutkern
from mutkern.audit import engine
from mutkern.audit.subject import Planner


@pytest.fixture
def audit(write, tmp_path, monkeypatch):
    """`ok` is the right verdict. Of these three variants, one is a fault. Its rejection is repeated once."""
    monkeypatch.setattr(Planner, "rejections_to_repeat", 1)  # some of these checkers are slow

    def audit(body, **options):
        text = "import ctypes, os, subprocess, sys, time, torch\n"
        text += "def check(kernel):\n    x = torch.randn(3, 200)\n"
        text += f"    ok, here = torch.allclose(kernel(x), x.softmax(-1)), {str(tmp_path)!r}\n"
        checker = write(
            "checker.py", text + "".join(f"    {line}\n" for line in [*body.splitlines(), "return ok"])
        )
        options = {"rule": ("capped-tile", "cleared-output"), "device": "cpu", "jobs": 2, **options}
        report = mutkern.run_audit(checker, SOFTMAX, **options)
        assert [control["status"] for control in report["controls"]] == ["accepted"] * 2
        return report["mutants"][0]

    return audit


@pytest.mark.parametrize(
    "body",
    [
        "os.chdir('/')",
        "os.mkdir(gone := f'{here}/{time.time_ns()}'); os.chdir(gone); os.rmdir(gone)",
        "assert sys.stdin.read() == ''",
        "if not ok: [(print('x' * 2**26), os.write(2, bytes(2**26))) for _ in range(32)]",
        "assert ok, 'x' * 2**28",
        "os.fork()",
        "if not ok: sys.exit(1)",
    ],
)
def test_bad_manners_change_no_verdict(audit, body):
    assert audit(body)["status"] == "detected"


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ("ctypes.string_at(0)", "the worker process died"),
        ("(os.fork() or time.sleep(1000)) and os._exit(0)", "the worker process died"),
        ("os.kill(os.getpid(), 9)", "the worker process died"),
        ("sys.exit()", "called exit()"),
        ("raise AssertionError from MemoryError()", "AssertionError"),
        ("raise RuntimeError('CUDA error: out of memory')", "out of memory"),
        ("raise RuntimeError('CUDA error: unknown error')", "unknown error"),
        ("raise RuntimeError('No CUDA GPUs are available')", "No CUDA GPUs"),
        ("subprocess.run(['sleep', '9'], timeout=0.01)", "TimeoutExpired"),
    ],
)
def test_a_death_or_a_shortage_is_an_error_and_no_detection(audit, trouble, reason):
    mutant = audit(f"if not ok: {trouble}")
    assert mutant["status"] == "error" and reason in mutant["reason"]


def test_a_run_that_fails_in_company_is_tried_alone(audit):
    body = "if not ok and len(__import__('psutil').Process().parent().children()) > 1: raise MemoryError"
    assert audit(body)["status"] == "detected"


def test_what_a_checker_starts_or_leaks_does_not_pile_up(audit, tmp_path):
    body = """\
os.mkdir(f"{here}/child{subprocess.Popen(['sleep', '1000']).pid}") if not ok else None
ctypes.pythonapi.Py_IncRef(ctypes.py_object(b'x' * 2**29))
os.mkdir(f"{here}/run{os.getpid()}-{time.time_ns()}")"""
    assert audit(body, jobs=1, explain=False)["status"] == "detected"
    runs = collections.Counter(path.name.partition("-")[0] for path in tmp_path.glob("run*"))
    assert runs.total() == 14 and max(runs.values()) <= 4
    children = [int(path.name.removeprefix("child")) for path in tmp_path.glob("child*")]
    assert [is_running(child) for child in children] == [False, False]


def test_shapes_that_would_take_hours_are_refused_with_an_estimate(write):
    checker = write("checker.py", "import torch\ndef check(kernel):\n    kernel(torch.ones(2**23, 1))")
    message = r"softmax<128> would take the simulator \d+ minutes or more, which makes about \d+ hours"
    with pytest.raises(mutkern.MutkernError, match=message):
        mutkern.run_audit(checker, SOFTMAX, device="cpu", jobs=2, explain=False)


def test_a_long_audit_is_announced_before_its_first_variant(audit, monkeypatch, caplog):
    monkeypatch.setattr(engine, "_LONG_SECONDS", 1e-6)
    warnings = {}
    audit("", progress=lambda stage, *_: warnings.setdefault(stage, len(caplog.records)))
    assert (warnings["Auditing originals"], warnings["Compiling originals"], len(caplog.records)) == (0, 1, 1)
    assert "for 3 runs on 2 workers" in caplog.text


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("block.cu", "// One", "// " + "x" * 2**20, r"block.cu: it has 1,049,\d+ bytes, and the limit"),
        ("block.cu", "-3.0e38f", "(" * 10**5 + "1" + ")" * 10**5, "block.cu: .*nested more than 200 levels"),
        ("block.cu", "-3.0e38f", "+".join("1" * 10**4), "block.cu: .*nested more than 200 levels"),
        ("row.py", "tl.arange(0, BLOCK)", "+".join("1" * 250), "row.py: .*nested more than 200 levels"),
        ("row.py", "tl.arange(0, BLOCK)", "(" * 10**4 + "1" + ")" * 10**4, "row.py:8: .*nested"),
        ("row.py", "tl.arange(0, BLOCK)", "-" * 10**5 + "1", "row.py: (Memory|Recursion)Error"),
        ("problem.py", "Dim(1, 64)", "Dim(10**9, 10**9)", r"x has [\d,]+ elements .* the limit"),
    ],
    ids=lambda value: value[:12],
)
def test_a_source_or_tensor_past_a_limit_is_refused(softmax, file, old, new, message):
    edit(softmax / file, old, new)
    with pytest.raises(mutkern.MutkernError, match=message):
        mutkern.run_audit(softmax / "checker.py", softmax, sample=1, device="cpu")


def test_nesting_just_within_the_limit_is_mutated(softmax):
    edit(softmax / "block.cu", "-3.0e38f", "+".join(["x[0]"] * 185))
    edit(softmax / "row.py", "    weights =", f"    row = {'+'.join(['row'] * 185)}\n    weights =")
    found = collections.Counter(m["file"] for m in mutkern.list_mutants(softmax, rule="minus-for-plus"))
    assert min(found["block.cu"], found["row.py"]) >= 184
