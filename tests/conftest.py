import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from mutkern.device import why_no_gpu

ROOT = Path(__file__).parents[1]


def pytest_collection_modifyitems(items):
    if reason := why_no_gpu():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {reason}"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MUTKERN_CACHE", str(shared / "cache"))
        yield


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def softmax(tmp_path):
    """A copy of the small example corpus, with its witnesses."""
    return Path(shutil.copytree(ROOT / "examples" / "softmax", tmp_path / "my corpus"))


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    return write


@pytest.fixture
def command(tmp_path):
    """Runs the real command in the test's folder. Whatever happens, it must not show a traceback."""

    def command(*arguments, **environment):
        result = subprocess.run(
            [sys.executable, "-m", "mutkern", *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | environment,
            capture_output=True,
            text=True,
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
