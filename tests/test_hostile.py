"""Checkers that misbehave, machines that are short of something, and the limits."""

import collections
import contextlib
import os
import shutil
import subprocess
import time

import psutil
import pytest
from conftest import SOFTMAX, edit, is_running

import mutkern
from mutkern.audit import estimate
from mutkern.device.gpu.queues import queues_for, use_one_queue
from mutkern.selection import Catalogue
from mutkern.workers.capacity import WORKER_BYTES, default_size
from mutkern.workers.local import LocalPool
from mutkern.workers.pool import Step


@pytest.fixture
def audit(write, tmp_path):
    """`ok` is the right verdict. Of these three variants, one is a fault."""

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
    assert runs.total() == 13 and max(runs.values()) <= 4
    (child,) = tmp_path.glob("child*")
    assert not is_running(int(child.name.removeprefix("child")))


def nothing():
    return False


def start_daemon():
    return os.getpid(), subprocess.Popen(["sleep", "1000"], start_new_session=True).pid


def test_no_worker_or_daemon_is_running_once_the_pool_has_closed():
    for _ in range(100):  # each is a race with the system, which ends a killed process in its own time
        with contextlib.closing(LocalPool(2, nothing, nothing)) as pool:
            pids = [pid for pair in pool.map("", start_daemon, [()] * 2) for pid in pair]
        assert not any(map(is_running, pids))


def test_dismissed_workers_have_ended_before_a_job_is_tried_alone():
    with contextlib.closing(LocalPool(2, nothing, nothing)) as pool:
        for disposable in (False, True) * 50:
            pids = pool.map("", os.getpid, [()] * 2, disposable=disposable)
            pool.dismiss()
            assert not any(map(is_running, pids))


def visible_gpu():
    time.sleep(0.2)
    return os.environ["CUDA_VISIBLE_DEVICES"]


def test_workers_are_spread_over_the_gpus_also_after_they_are_replaced():
    with contextlib.closing(LocalPool(4, nothing, nothing, gpus=["3", "GPU-b"])) as pool:
        for disposable in (False, True):
            found = pool.map("", visible_gpu, [()] * 4, disposable=disposable)
            assert collections.Counter(found) == {"3": 2, "GPU-b": 2}


def queues(subject, again):
    return Step(queues, (None, False)) if again else os.environ["CUDA_DEVICE_MAX_CONNECTIONS"]


@pytest.mark.parametrize(("users", "plain", "streams"), [(None, "1", "8"), ("4", "4", "4")])
def test_only_what_uses_streams_needs_a_worker_with_several_queues(monkeypatch, users, plain, streams):
    monkeypatch.delenv("CUDA_DEVICE_MAX_CONNECTIONS", raising=False)
    if users:
        monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", users)
    ((_, mutants),) = Catalogue.load(SOFTMAX, ()).problems
    racing = [mutant for mutant in mutants if mutant.needs == "second-stream"]
    others = [mutant for mutant in mutants if mutant not in racing]
    with contextlib.closing(LocalPool(2, use_one_queue, nothing)) as pool:
        pool.environment_for = queues_for
        assert set(pool.map("", queues, [(mutant, False) for mutant in others])) == {plain}
        jobs = [(subject, True) for mutant in racing for subject in (mutant, mutant.program)]
        assert pool.map("", queues, jobs) == [streams] * 6


@pytest.mark.parametrize(
    ("host", "gpus", "files", "workers"),
    [
        (100, [], {}, 64),
        (5, [], {}, 5),
        (0, [], {}, 1),
        (100, [50], {}, 16),
        (100, [50, 3], {}, 6),
        (100, [], {"cpu.max": "250000 100000", "memory.max": "max"}, 3),
        (100, [], {"cpu.max": "max 100000", "memory.max": str(2 * WORKER_BYTES)}, 2),
    ],
)
def test_the_number_of_workers_follows_cores_and_memory(monkeypatch, tmp_path, host, gpus, files, workers):
    memory = psutil.virtual_memory()._replace(available=host * WORKER_BYTES)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert default_size([room * WORKER_BYTES for room in gpus], tmp_path) == workers


def test_shapes_that_would_take_hours_are_refused_with_an_estimate(write):
    checker = write("checker.py", "import torch\ndef check(kernel):\n    kernel(torch.ones(2**23, 1))")
    message = r"softmax<128> would take the simulator \d+ minutes or more, which makes about \d+ hours"
    with pytest.raises(mutkern.MutkernError, match=message):
        mutkern.run_audit(checker, SOFTMAX, device="cpu", jobs=2, explain=False)


def test_a_long_audit_is_announced_before_its_first_variant(audit, monkeypatch, caplog):
    monkeypatch.setattr(estimate, "_LONG_SECONDS", 1e-6)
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


def test_workers_make_the_mutants_that_the_controller_would(tmp_path, monkeypatch):
    for number in range(8):
        folder = shutil.copytree(SOFTMAX, tmp_path / "corpus" / str(number))
        edit(folder / "problem.py", '"softmax"', f'"softmax{number}"')
    monkeypatch.setenv("MUTKERN_CACHE", str(tmp_path / "shared"))
    with monkeypatch.context() as patch, contextlib.closing(LocalPool(2, nothing, nothing)) as pool:
        patch.delattr("mutkern.mutate.mutants._apply")
        shared = Catalogue.load(tmp_path / "corpus", (), pool=pool).mutants
    monkeypatch.setenv("MUTKERN_CACHE", str(tmp_path / "alone"))
    assert shared and shared == Catalogue.load(tmp_path / "corpus", ()).mutants
