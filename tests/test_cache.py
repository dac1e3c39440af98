"""Sharing the cache, damage to it, and its size."""

import json
import os
import random
import shutil
import subprocess
import sys

import pytest
from conftest import SOFTMAX

import mutkern
from mutkern import cache, cache_size

CHECKER, RULES = SOFTMAX / "checker.py", ["unmasked-store", "overwrite-accumulator", "remainder-dropped"]


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MUTKERN_CACHE", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


# Numba takes many seconds to compile the simulator again. The next test covers the check of its folder.
@pytest.mark.parametrize("spared", ["numba", pytest.param(None, marks=pytest.mark.slow)])
def test_two_runs_share_a_cache_and_whatever_is_damaged_in_it_is_rebuilt(request, tmp_path, spared):
    wanted, compiled = mutkern.run_audit(CHECKER, SOFTMAX, rule=RULES, device="cpu"), cache.place("numba")
    folder = request.getfixturevalue("own_cache")
    shutil.copytree(compiled, cache.place("numba"))
    words = [sys.executable, "-m", "mutkern", "audit", CHECKER, "--corpus", SOFTMAX, "--device", "cpu", "-j1"]
    words += [*(f"--rule={rule}" for rule in RULES), "--out"]

    def run(*names):
        processes = [subprocess.Popen([*words, tmp_path / name], stdout=subprocess.DEVNULL) for name in names]
        assert [process.wait() for process in processes] == [0] * len(names)
        return [json.loads((tmp_path / name / "report.json").read_text()) for name in names]

    assert run("a", "b") == [wanted, wanted]
    files, generator = sorted(path for path in folder.rglob("*") if path.is_file()), random.Random(0)
    assert {"triton", "nvrtc", "numba", "judgements", "causes"} <= {
        path.name for path in cache.place().iterdir()
    }
    for path in files:
        if spared in path.relative_to(folder).parts:
            continue
        data = path.read_bytes()
        middle = len(data) // 2
        plausible = data.replace(b"max.f32", b"min.f32")  # which Triton would run without a complaint
        damaged = generator.choice([b"", data[:middle], data[:middle] + b"?!" + data[middle + 2 :]])
        path.write_bytes(plausible if plausible != data else damaged)
    assert run("c") == [wanted]


@pytest.mark.parametrize("content", [b"code", b"cade", b""])
def test_a_folder_that_another_program_caches_in_is_emptied_if_it_has_changed(own_cache, content):
    file = (folder := cache.place("numba", "version")) / "inner" / "compiled"
    with cache.checked_folder(folder):
        file.parent.mkdir(parents=True)
        file.write_bytes(b"code")
    file.write_bytes(content)
    with cache.checked_folder(folder):
        assert file.exists() == (content == b"code")


def test_the_least_recently_used_entries_go_once_no_run_needs_them(own_cache, monkeypatch):
    monkeypatch.setenv("MUTKERN_CACHE_LIMIT", "1M")
    keys = [cache.digest(number) for number in range(20)]
    with cache_size.in_use():
        with cache_size.in_use():
            for number, key in enumerate(keys):
                cache.put("nvrtc", key, os.urandom(100_000))
                os.utime(cache.place("nvrtc", key[:2], key[2:]), (number + 1, 0))
        assert mutkern.inspect_cache()["bytes"] > 2_000_000
        with pytest.raises(mutkern.MutkernError, match="another run is using"):
            mutkern.inspect_cache(clear=True)
    assert [cache.get("nvrtc", key) is not None for key in keys] == [False] * 10 + [True] * 10


def test_a_run_that_ends_removes_only_abandoned_scratch_folders(own_cache):
    (abandoned := cache.place(cache.SCRATCH, "left")).mkdir(parents=True)
    with cache.scratch() as folder:
        with cache_size.in_use():
            pass
        assert folder.is_dir()
    with cache_size.in_use():
        pass
    assert not abandoned.exists()


def test_clearing_spares_whatever_else_is_in_the_folder(own_cache, cli):
    cache.put("nvrtc", cache.digest(1), b"code")
    (thesis := own_cache / "thesis.tex").write_text("mine")
    assert json.loads(cli("cache", "--json").stdout)["bytes"] > 0
    assert "0 MiB, of at most 10,240 MiB" in cli("cache", "--clear").stdout
    assert cache.get("nvrtc", cache.digest(1)) is None and thesis.read_text() == "mine"
    result = cli("cache", MUTKERN_CACHE_LIMIT="lots")
    assert result.exit_code == 2 and "such as 500M" in result.stderr
