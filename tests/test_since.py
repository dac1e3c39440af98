"""What --since audits after each kind of change. No kernel runs here."""

import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import commit_all, edit, git

from mutkern.api.request import Request
from mutkern.api.session import Session
from mutkern.checkers import used_files
from mutkern.checkers.function import FunctionChecker
from mutkern.subjects.corpus.subject import CorpusSubject

MODULES = ["conftest.py", "tools/compare-all.py", "shared/__init__.py", "shared/limits.py", "unrelated.py"]


@pytest.fixture
def narrowed(softmax, write, tmp_path, monkeypatch):
    """Gives the mutants that --since keeps in a new repository, and the file that made it keep all."""
    checker = write("checks/checker.py", "import os\ndef check(kernel): os.system('sh run.sh')")
    for name in (*MODULES, "data/cases.bin", "README.md"):
        write(name, "")
    write("run.sh", "python tools/compare-all.py")
    edit(softmax / "problem.py", "import torch", "import torch\n\ndef later():\n    import shared.limits")
    commit_all(tmp_path)
    monkeypatch.chdir(tmp_path)

    def narrowed():
        request, read = Request.of({"since": "HEAD", "rule": "wrong-exp-base"}), FunctionChecker.read(checker)
        session = Session({"": read}, CorpusSubject(softmax, ()), request)
        mutants, culprit = session._narrowed(read.files, session.chosen)
        return mutants, culprit and str(culprit.relative_to(tmp_path))

    return narrowed


def test_every_change_that_may_bear_on_the_run_counts(narrowed, write, tmp_path):
    def counts(name):
        mutants, culprit = narrowed()
        git(tmp_path, "reset", "--hard")
        assert (len(mutants), culprit) in ((3, name), (0, None))
        return bool(mutants)

    for name in (*MODULES, "data/cases.bin", "run.sh", "README.md"):
        write(name, "# edited")
        assert counts(name) == (name not in ("unrelated.py", "README.md")), name
        Path(name).unlink()
        assert counts(name) == (name != "README.md"), name
    git(tmp_path, "add", write("data/quick", ""))
    assert counts("data/quick")


def test_a_change_to_a_problem_does_not_count_for_everything(narrowed, softmax):
    edit(softmax / "problem.py", "import torch", "import torch  # edited")
    mutants, culprit = narrowed()
    assert (len(mutants), culprit) == (3, None)


def test_a_comment_that_silences_another_line_counts_for_that_line(narrowed, softmax, tmp_path):
    comment = "    # mutkern: skip * -- a hot loop\n"
    edit(softmax / "row.py", "    weights =", "\n\n    weights =")
    git(tmp_path, "commit", "-am", "-")
    for old, new, reason in (("", comment, "a hot loop"), (comment, "", "")):
        edit(softmax / "row.py", f"{old}\n\n    weights =", f"{new}\n\n    weights =")
        assert [(mutant.file, mutant.silenced) for mutant in narrowed()[0]] == [("row.py", reason)]
        git(tmp_path, "commit", "-am", "-")


def test_data_is_noticed_outside_the_checkers_folder_but_caches_are_not(write, tmp_path, monkeypatch):
    data = [write(name, "") for name in ("elsewhere/cases.json", "project/data/cases.json")]
    caches = [write(name, "") for name in (".triton/a.json", "project/jit_cache/a.json", "temporary/a.json")]
    git(tmp_path / "project", "init")
    monkeypatch.setattr(used_files, "_SYSTEM_FOLDERS", ())
    for temporary, noticed in ((tmp_path / "temporary", data), (tmp_path, data[1:])):
        monkeypatch.setattr(tempfile, "tempdir", str(temporary))
        used = used_files.UsedFiles(tmp_path / "project" / "checks")
        with used.watching():
            for path in (*data, *caches):
                path.read_text()
        assert list(used.paths) == noticed


@pytest.mark.parametrize("name", ["<generated>", "_ops.py", "launcher.so"])
def test_a_generated_module_has_no_file_to_notice(tmp_path, monkeypatch, name):
    used = used_files.UsedFiles(tmp_path)
    with used.watching():
        monkeypatch.setitem(sys.modules, "generated", SimpleNamespace(__file__=name))
    assert used.paths == ()
