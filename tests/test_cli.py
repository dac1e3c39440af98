"""The command: its output, exit codes and messages."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from mutkern.cli import main
from mutkern.report.diffs import one_line_diff
from mutkern.words import rate

CALLS = "import torch\ndef check(kernel):\n    kernel(torch.randn(2, 8))\n"


@pytest.mark.parametrize(
    ("text", "code", "message"),
    [
        (None, 2, "checker.py: No such file"),
        ("def check(kernel)\n", 2, "checker.py:1: syntax error"),
        ("def test(kernel): pass", 2, "checker.py: it must define a function check(kernel)"),
        ("\nimport missing\ncheck = missing.check", 2, "checker.py:2: ModuleNotFoundError"),
        ("def check(): pass", 2, "checker.py: check() must take (kernel) or (kernel, problem)"),
        (CALLS + "    return 0.003", 2, "checker.py: check() returned 0.003"),
        (CALLS + "    exit()", 2, "checker.py: check() called exit()"),
        ("def check(kernel): return True", 3, "checker.py: it never calls the kernel"),
        (CALLS + "    return False, 'too far off'", 3, "rejects every correct implementation (too far off)"),
        (
            CALLS.replace("8)", "8).half()"),
            3,
            "checker.py:3: TypeError: x must be torch.float32, not torch.float16",
        ),
        (CALLS.replace("2, 8", "8"), 3, "x has shape (8,), but must be [M N]"),
    ],
)
def test_a_bad_checker_gets_a_short_message(cli, softmax, write, tmp_path, text, code, message):
    if text is not None:
        write("checker.py", "").write_text(text)
    result = cli("audit", tmp_path / "checker.py", "--corpus", softmax, "--device", "cpu", "--out", tmp_path)
    assert (result.exit_code, result.stdout) == (code, "")
    assert message in result.stderr.splitlines()[-1]
    assert not (tmp_path / "report.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "list --corpus nowhere",
            "nowhere: no such folder. The bundled corpora are: contest, core, hopper, kda, kda_bf16",
        ),
        ("list --corpus empty", "empty: no problem.py"),
        ("list --corpus kda --family snyc", "there is no family 'snyc'"),
        ("list --corpus kda --rule nothing*", "no rule matches 'nothing*'"),
        ("show zzz --corpus kda", "has the id 'zzz'"),
        ("show split-exp --corpus kda", "fits 2 mutants"),
        ("rules --rules nowhere", "nowhere: no such folder"),
        ("audit checker.py --corpus kda --out checker.py", "cannot create the folder checker.py"),
        ("audit checker.py --corpus kda --rule drop-fence", "no mutants of these families and rules"),
        ("audit checker.py --corpus kda --device cuda", "no usable GPU"),
    ],
)
def test_bad_usage_gets_a_short_message(command, write, tmp_path, arguments, message):
    write("checker.py", CALLS)
    (tmp_path / "empty").mkdir()
    # Only a new process can be kept from the GPU, and each costs an import of torch.
    result = command(*arguments.split(), **{"CUDA_VISIBLE_DEVICES": ""} if "cuda" in arguments else {})
    assert result.returncode == 2
    assert message in result.stderr and len(result.stderr.splitlines()) == 1


def test_an_incomplete_audit_exits_with_4_and_says_why(command, softmax, write, tmp_path):
    write(
        "checker.py",
        "import os, torch\ndef check(kernel):\n    if kernel(torch.ones(1, 200)).sum() > 2: os.abort()",
    )
    result = command(
        "audit", "checker.py", "--corpus", softmax, "--rule", "capped-tile", "--rule", "over*", "--out", "out"
    )
    assert result.returncode == 4
    assert "INCOMPLETE: could not judge" in result.stdout and "the worker process died" in result.stdout
    assert json.loads((tmp_path / "out" / "report.json").read_text())["complete"] is False


def test_list_show_and_replay_tell_of_the_same_mutant(command, tmp_path):
    first, _ = command("list", "--corpus", "kda", "--rule", "split-exp").stdout.splitlines()
    place, name = first.split()[:2]
    assert place == "chunked.cu:118"
    shown = command("show", name[-6:], "--corpus", "kda").stdout
    assert "exp2f(decay[i][d]) * (1.0f / exp2f(decay[j][d]))" in shown and "Stored witness" in shown
    replayed = command("replay", name, "--corpus", "kda", "--export", "tensors.pt").stdout
    assert "Wrong (non-finite)" in replayed and "nan" in replayed
    # With g at -5 throughout, exp(-5 t) leaves the range of float32 at t = 18, and a later token meets it.
    assert "shrunk from B=1 H=1 K=41 T=69 V=43:\n  B=1 H=1 K=16 T=19 V=16" in replayed
    saved = torch.load(tmp_path / "tensors.pt")
    assert saved["inputs"]["g"].shape == (1, 19, 1, 16)
    assert saved["expected"]["o"].isfinite().all() and saved["actual"]["o"].isnan().any()


def test_an_internal_error_is_not_taken_for_a_failed_gate(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("mutkern.mutate.rule_files.load_rules", lambda folders: 1 / 0)
    result = CliRunner().invoke(main, ["rules"])
    assert result.exit_code == 70 and "ZeroDivisionError" in result.stderr


def test_rules_as_json(command):
    rules = {rule["name"]: rule for rule in json.loads(command("rules", "--json").stdout)}
    wanted = {"name": "split-exp", "family": "precision", "languages": ["cuda", "triton"], "benign": False}
    assert wanted.items() <= rules["split-exp"].items()


def test_witness_prints_its_counts(command, softmax):
    result = command(
        "witness", "--corpus", softmax, "--rule", "split-exp", "--rule", "cleared-output", "--device", "cpu"
    )
    assert "Mutants: 3 fault." in result.stdout
    assert "Of 2 controls held out of the noise estimate, 0 were judged wrong." in result.stdout


def test_doctor_runs_both_languages_with_no_compiler_on_the_path(command, device):
    result = command("doctor", "--device", device, "--json", PATH="", CC="/missing", TRITON_INTERPRET="1")
    found = json.loads(result.stdout)
    assert found["checks"] == {"cuda": None, "triton": None}
    assert found["mismatches"] == []
    assert found["environment"]["device"] == device


@pytest.mark.gpu
def test_the_gpu_is_chosen_when_there_is_one(command):
    assert "(GPU)" in command("doctor").stdout


@pytest.mark.parametrize("arguments", ["--help", "audit --help", "cache"])
def test_the_help_imports_nothing_heavy(command, arguments):
    result = command(*arguments.split(), PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "click" in imported
    assert not imported & {"torch", "triton", "numba"}


@pytest.mark.parametrize("first", ["import set_path", "import sys\nsys.path.append(__file__[:-10] + 'lib')"])
def test_a_checker_may_make_a_module_importable(cli, softmax, write, tmp_path, first):
    write("set_path.py", "import sys\nsys.path.append(__file__[:-11] + 'lib')")
    write("lib/elsewhere.py", "def check(kernel): return True")
    checker = write("checker.py", f"{first}\nfrom elsewhere import check")
    result = cli("audit", checker, "--corpus", softmax, "--device", "cpu", "--out", tmp_path)
    assert "it never calls the kernel" in result.stderr


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        ("mer", "merge"),
        ("audit kernelbench_v", "kernelbench_verified"),
        ("audit x --min-d", "--min-detection"),
        ("audit x --corpus kda_", "kda_bf16"),
        ("audit x --family pre", "precision"),
        ("list --rule split-e", "split-exp"),
        ("report --format ju", "junit"),
    ],
)
def test_bash_completes(words, wanted, tmp_path):
    script = f"""
        eval "$(_MUTKERN_COMPLETE=bash_source mutkern)"
        COMP_WORDS=(mutkern {words}); COMP_CWORD={len(words.split())}
        _mutkern_completion mutkern; echo "${{COMPREPLY[@]}}"
    """
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    found = subprocess.check_output(
        ["bash", "-c", script], env=os.environ | {"PATH": path}, cwd=tmp_path, text=True
    )
    assert found.split() == [wanted]


def test_a_rate_is_never_rounded_to_all_or_nothing():
    counts = [(0, 0), (0, 5), (1, 9000), (1, 3), (8999, 9000), (5, 5)]
    assert [rate(*pair) for pair in counts] == ["-", "0.0%", "0.1%", "33.3%", "99.9%", "100.0%"]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("-  for (i = 0; i < n; ++i)\n+  for (i = 0; i <= n; ++i)", "i < n;  ->  i <= n;"),
        ("-x = a * b;\n+x = a;", "= a * b;  ->  = a;"),
        ("-  __syncthreads();\n+  ", "removed: __syncthreads();"),
        ("+  f();\n@@ -9 +9,0 @@\n-  f();", "moved: f();"),
    ],
)
def test_one_line_diffs(lines, expected):
    assert one_line_diff(f"--- a/k.cu\n+++ b/k.cu\n@@ -1 +1 @@\n{lines}\n") == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("absent.py --corpus kda", "absent.py: No such file"),
        ("broken.py --corpus kda", "broken.py:2: syntax error"),
        ("misnamed.py --corpus kda", "it must define a function check"),
        ("misspelt.py --corpus kda", "misspelt.py:3: ModuleNotFoundError: No module named 'numpyy'"),
        ("absent --mutate misnamed.py", "absent: no such file or folder"),
        ("misnamed.py --mutate absent.py", "absent.py: No such file"),
    ],
)
def test_a_plain_mistake_is_reported_before_torch_is_imported(write, tmp_path, words, message):
    write("broken.py", "def check(kernel):\nreturn True")
    write("misnamed.py", "def test(kernel): ...  # check")
    write("misspelt.py", '"""A checker."""\nimport os, torch\nfrom numpyy.testing import check')
    script = "import sys, mutkern.cli\ntry: mutkern.cli.main()\nfinally: print('torch' in sys.modules)"
    words = [sys.executable, "-c", script, "audit", *words.split()]
    result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "False\n") and message in result.stderr


def test_the_controller_leaves_the_simulator_to_its_workers(write, softmax, tmp_path):
    write("checker.py", "import torch\ndef check(kernel):\n    kernel(torch.ones(1, 8))")
    script = "import sys, mutkern.cli\ntry: mutkern.cli.main()\nfinally: print('numba' in sys.modules)"
    words = ["audit", "checker.py", "--corpus", softmax, "--rule", "gain-error", "--device", "cpu", "-j1"]
    result = subprocess.run([sys.executable, "-c", script, *words], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0 and result.stdout.endswith(b"\nFalse\n")


def test_a_folder_to_mutate_is_told_which_files_are_taken(command, write):
    result = command("audit", write("test_a.py", ""), "--mutate", write("pkg/ops.py", "").parent)
    assert result.returncode == 2 and "--mutate takes a file that ends in" in result.stderr
