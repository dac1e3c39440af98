"""Runs that are broken off, and go on."""

import json
import resource
import signal
import subprocess
import sys

import psutil
import pytest
from conftest import SOFTMAX, edit, is_running, wait_until

import mutkern

RULES = ["short-bound", "half-exp", "drop-term", "cleared-output"]
OPTIONS = {"rule": RULES, "device": "cpu", "jobs": 2}
# It counts its runs, and from the 15th waits for as long as the file `hold` exists.
CHECKER = """
    import os, subprocess, time, torch

    def check(kernel):
        here = os.path.dirname(__file__)
        with open(f"{here}/runs", "a") as runs:
            is_late = runs.tell() >= 14 and os.path.exists(f"{here}/hold")
            runs.write(".")
        if is_late:
            os.mkdir(f"{here}/daemon{subprocess.Popen(['sleep', '1000'], start_new_session=True).pid}")
            while os.path.exists(f"{here}/hold"):
                time.sleep(0.05)
        x = torch.randn(3, 200)
        return torch.allclose(kernel(x), x.softmax(-1), atol=1e-4)
"""


# The command gives SIGTERM the handler of SIGINT.
@pytest.mark.parametrize(
    "how", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGTERM, signal.SIGKILL, "full disk"]
)
def test_a_resumed_run_ends_like_an_unbroken_one_and_nothing_is_left_running(write, tmp_path, how):
    checker, out = write("checks/checker.py", CHECKER), tmp_path / "out"
    runs, hold, log = checker.with_name("runs"), write("checks/hold", ""), out / "verdicts.jsonl"
    words = [sys.executable, "-m", "mutkern", "audit", checker, "--corpus", SOFTMAX, "--out", out]
    words += ["--device", "cpu", "-j2", *(f"--rule={rule}" for rule in RULES)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as controller:
        wait_until(lambda: len(list(checker.parent.glob("daemon*"))) >= 2)
        family = [process.pid for process in psutil.Process(controller.pid).children(recursive=True)]
        if how == "full disk":  # there is room for a part of the next line
            resource.prlimit(controller.pid, resource.RLIMIT_FSIZE, (log.stat().st_size + 20,) * 2)
            hold.unlink()
        else:
            controller.send_signal(how)
        message = controller.communicate()[1]
    assert controller.returncode == (-how if how == signal.SIGKILL else 4)
    assert how == signal.SIGKILL or "--resume" in message.splitlines()[-1]
    assert len(family) >= 5 and not (out / "report.json").exists()
    wait_until(lambda: not any(map(is_running, family)))

    hold.unlink(missing_ok=True)
    reports, counts = [], []
    for options in ({"out": out, "resume": True}, {}):
        runs.write_text("")
        reports.append(mutkern.run_audit(checker, SOFTMAX, **OPTIONS, **options))
        counts.append(len(runs.read_text()))
    assert reports[0] == reports[1] == json.loads((out / "report.json").read_text())
    assert 0 < counts[0] <= counts[1] - 11


def test_it_refuses_to_resume_after_a_change(write, softmax, tmp_path):
    files = [
        write("checks/helper.py", "A = 1\n"),
        write("elsewhere/far.py", "A = 1\n"),
        write("checks/limit.txt", "1"),
    ]
    checker = write(
        "checks/checker.py",
        """
        import importlib, pathlib, sys, torch, helper

        def check(kernel):
            here = pathlib.Path(__file__).parent
            sys.path.append(str(here / "../elsewhere"))
            importlib.import_module("far")
            (here / "log.txt").write_text(str(id(kernel)))
            return bool(kernel(torch.ones(1, 9)).sum() <= float((here / "limit.txt").read_text()) + 0.1)
        """,
    )
    options = {"rule": "capped-tile", "device": "cpu", "out": tmp_path / "out", "resume": True}
    first = mutkern.run_audit(checker, softmax, **options)
    names = dict(zip(files, ("helper.py", "far.py", "limit.txt"), strict=True)) | {checker: "the checker"}
    names |= {softmax / name: "the corpus" for name in ("block.cu", "problem.py", "witnesses.json")}
    for file, name in names.items():
        text = file.read_text()
        file.write_text(text + "\n")
        with pytest.raises(mutkern.MutkernError, match=f"cannot resume: .*{name} has changed"):
            mutkern.run_audit(checker, softmax, **options)
        file.write_text(text)
    with pytest.raises(mutkern.MutkernError, match="--seed has changed"):
        mutkern.run_audit(checker, softmax, seed=1, **options)
    (log := checker.with_name("log.txt")).unlink()
    assert mutkern.run_audit(checker, softmax, **options) == first and not log.exists()


def test_errors_and_damaged_lines_are_judged_again_and_a_forgotten_flag_loses_nothing(write, tmp_path):
    checker = write(
        "checker.py",
        f"""
        import os, torch

        def check(kernel):
            x = torch.randn(3, 200)
            ok = torch.allclose(kernel(x), x.softmax(-1))
            if not ok and os.path.exists({str(busy := write("busy", ""))!r}):
                raise MemoryError
            return ok
        """,
    )
    options = {"rule": ["capped-tile", "cleared-output"], "device": "cpu", "out": tmp_path / "out"}
    assert not mutkern.run_audit(checker, SOFTMAX, **options)["complete"]
    busy.unlink()
    edit(log := tmp_path / "out" / "verdicts.jsonl", '"accepted"', '"rejected"')
    resumed, kept = mutkern.run_audit(checker, SOFTMAX, resume=True, **options), log.read_text()
    assert resumed["complete"] and resumed == mutkern.run_audit(checker, SOFTMAX, **options)
    assert log.with_name("verdicts.jsonl.old").read_text() == kept


def test_a_helper_that_is_edited_meanwhile_and_a_second_run_in_the_folder_are_refused(write, tmp_path):
    helper = write("helper.py", "")
    checker = write("checker.py", "import helper, torch\ndef check(kernel): kernel(torch.ones(1, 9))")
    options = {"rule": "capped-tile", "device": "cpu", "out": tmp_path / "out"}

    def meddle(stage, done, total):
        if (stage, done) == ("Auditing", 0):
            helper.write_text("TOLERANCE = 1")
            with pytest.raises(mutkern.MutkernError, match="another audit is writing"):
                mutkern.run_audit(checker, SOFTMAX, **options)

    with pytest.raises(mutkern.MutkernError, match=r"helper.py was edited during the audit"):
        mutkern.run_audit(checker, SOFTMAX, progress=meddle, **options)
