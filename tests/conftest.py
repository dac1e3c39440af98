import contextlib
import copy
import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import msgspec
import psutil
import pytest
import torch
from click.testing import CliRunner
from hypothesis import settings

import mutkern
from mutkern.cli import main
from mutkern.device import why_no_gpu
from mutkern.report import scores
from mutkern.report.schema import Entry, Head, to_json

ROOT = Path(__file__).parents[1]
SOFTMAX = ROOT / "examples" / "softmax"
TOOLS = ROOT / ".venv" / "tools"

# Ray reads these as it is imported. The first keeps it on 127.0.0.1.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}

torch.set_num_threads(1)  # the tensors are small, and idle threads would spin on cores that workers need

gc.set_threshold(100_000)  # as the command does

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Gives all pytest processes one cache. It starts empty, unless MUTKERN_TEST_CACHE names one to keep.

    A fixture would be too late: the simulator chooses its folder when a test module imports it.
    """
    for name in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY", "GITHUB_WORKSPACE"):
        os.environ.pop(name, None)
    if not os.environ.get("MUTKERN_TEST_CACHE"):  # the processes of pytest-xdist inherit it
        os.environ["MUTKERN_TEST_CACHE"] = folder = tempfile.mkdtemp(prefix="mutkern-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["MUTKERN_CACHE"] = str(Path(os.environ["MUTKERN_TEST_CACHE"]).absolute())


def pytest_collection_modifyitems(items):
    if reason := why_no_gpu():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {reason}"))


@pytest.fixture(scope="session", autouse=True)
def without_pytest_plugins():
    """An audit whose tests load third-party plugins cannot pass its fork server on, which costs 6 seconds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        yield


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def softmax(tmp_path):
    """A copy of the small example corpus, with its witnesses."""
    return Path(shutil.copytree(SOFTMAX, tmp_path / "my corpus"))


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    return write


@pytest.fixture
def command(tmp_path, cli):
    """Runs `mutkern` in the test's folder. Whatever happens, it must not show a traceback.

    With environment variables it starts a new process, because libraries read them as they are imported.
    Without them it runs in this process, which saves two imports of torch.
    """

    def command(*arguments, **environment):
        words = [sys.executable, "-m", "mutkern", *map(str, arguments)]
        if not environment:
            with contextlib.chdir(tmp_path):
                result = cli(*arguments)
            return subprocess.CompletedProcess(words, result.exit_code, result.stdout, result.stderr)
        result = subprocess.run(
            words, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
        )
        assert "Traceback" not in result.stderr
        return result

    return command


@pytest.fixture
def write_rule(write):
    """Adds a rule with one form to a folder, and returns that folder."""

    def write_rule(name, pattern, replacement, example, *, language="cuda", head=""):
        form = f"pattern = '{pattern}'\nreplace = '{replacement}'\nexample = {example}"
        return write(f"rules/{name}.toml", f"summary = 'x'\n{head}\n[[{language}]]\n{form}").parents[1]

    return write_rule


def needs(what, found):
    """CI installs these, so there a missing one is a failure."""
    if not found:
        (pytest.fail if os.environ.get("MUTKERN_ALL_TOOLS") else pytest.skip)(f"needs {what}: run .ci/tools")
    return found


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert condition()


def is_running(pid):
    try:
        return psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def cli(monkeypatch):
    """Runs `mutkern` in this process and in its current folder, and returns click's result."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def cli(*arguments, **environment):
        result = CliRunner().invoke(main, [*map(str, arguments)], env=environment, catch_exceptions=False)
        assert "Traceback" not in result.stderr
        return result

    return cli


@pytest.fixture(scope="session")
def weak_report():
    """A real report with misses, false kills and mutants outside the rates. Copy it to change it."""
    rules = ["*-bound", "half-*", "drop-barrier", "double-barrier", "wide-exp", "cleared-output", "drop-term"]
    return mutkern.run_audit(
        ROOT / "tests" / "erratic_checker.py",
        SOFTMAX,
        rule=[*rules, "reversed-sum", "all-zeros"],
        device="cpu",
    )


@pytest.fixture
def patched_report():
    """A stored audit of examples/library, with a patch and a suspected bug."""
    return json.loads((ROOT / "tests" / "recorded" / "report_with_patch.json").read_text())


def entries_of(report):
    return [*report["mutants"], *report["controls"], *report["excluded_controls"]]


def rescored(report, **statuses):
    """The report that these verdicts, by id, would have given."""
    entries = [entry | statuses.get(entry["id"], {}) for entry in entries_of(report)]
    kept = msgspec.convert([entry for entry in entries if entry["status"]], list[Entry])
    return copy.deepcopy(to_json(scores.assemble(msgspec.convert(report, Head), kept)))


NASTY = '=cmd|\' </script><img src=x onerror=alert(1)> [link](x) **bold** `code` | cell, "q" ]]> &amp; %0A'
NASTY += " \0\x1b[31m\ud800\r\n::error::x ##[error]y\n# z <!-- {{ 7 * 7 }}"


def hostile(report):
    """With that in every text that comes from a source, a name or a checker."""
    report = copy.deepcopy(report)
    for entry in entries_of(report):
        entry |= {key: NASTY + entry[key] for key in ("id", "problem", "file", "rule")} | {"reason": NASTY}
        entry["diff"] = entry["diff"].replace("\n+ ", f"\n+ {NASTY}") + f"+{NASTY}\n"
    for finding in report["findings"]:
        finding |= {"text": NASTY, "remedy": NASTY, "mutants": [NASTY + name for name in finding["mutants"]]}
    report["sources"] = {NASTY + name: NASTY + text for name, text in report["sources"].items()}
    report["settings"] |= {"checker": NASTY, "corpus": NASTY, "rule": [NASTY]}
    report["provenance"]["command"] = NASTY
    return report


def git(folder, *words):
    identity = ["-c", "user.name=-", "-c", "user.email=-"]
    subprocess.run(["git", *identity, *words], cwd=folder, check=True, capture_output=True)


def commit_all(folder):
    for words in (["init"], ["add", "."], ["commit", "-m", "-"]):
        git(folder, *words)


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


@pytest.fixture
def example(tmp_path, monkeypatch):
    """Copies a project of examples/ into the test's folder, and goes there."""

    def example(name):
        shutil.copytree(
            ROOT / "examples" / name,
            tmp_path,
            dirs_exist_ok=True,
            ignore=shutil.ignore_patterns("__pycache__"),
        )
        monkeypatch.chdir(tmp_path)
        return tmp_path

    return example


def snapshot(folder):
    """Every file's bytes, and every folder."""
    return {path.relative_to(folder): path.is_dir() or path.read_bytes() for path in folder.rglob("*")}


def statuses(report, part="mutants"):
    found = {}
    for entry in report[part]:
        found.setdefault((entry["line"], entry["rule"]), set()).add(entry["status"])
    return {place: own.pop() if len(own) == 1 else own for place, own in found.items()}
