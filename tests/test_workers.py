"""The pool: how many workers there are, which gets a job, and that none is left behind."""

import collections
import contextlib
import gc
import os
import shutil
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from conftest import SOFTMAX, edit, is_running

from mutkern.device.gpu.queues import queues_for, use_one_queue
from mutkern.selection import Catalogue
from mutkern.workers.capacity import WORKER_BYTES, default_size
from mutkern.workers.local import LocalPool
from mutkern.workers.pool import Step


def nothing():
    return False


def start_daemon():
    return os.getpid(), subprocess.Popen(["sleep", "1000"], start_new_session=True).pid


def test_no_worker_or_daemon_is_running_once_the_pool_has_closed():
    for _ in range(100):  # each is a race with the system, which ends a killed process in its own time
        with contextlib.closing(LocalPool(2, nothing, nothing)) as pool:
            pids = [pid for pair in pool.map("", start_daemon, [()] * 2) for pid in pair]
        assert not any(map(is_running, pids))


def test_stopped_workers_have_ended_before_a_job_is_tried_alone():
    with contextlib.closing(LocalPool(2, nothing, nothing)) as pool:
        for disposable in (False, True) * 50:
            pids = pool.map("", os.getpid, [()] * 2, disposable=disposable)
            pool.stop_workers()
            assert not any(map(is_running, pids))


def surroundings():
    return os.getppid(), Path.cwd(), os.environ.get("SETTING"), gc.isenabled()


def test_the_fork_server_is_reused_in_another_folder_but_not_with_other_variables(tmp_path, monkeypatch):
    def ask():
        with contextlib.closing(LocalPool(1, nothing, nothing)) as pool:
            return pool.map("", surroundings, [()])[0]

    server, *_ = ask()
    monkeypatch.chdir(tmp_path)
    assert ask() == (server, tmp_path, None, True)
    monkeypatch.setenv("SETTING", "new")
    other, *rest = ask()
    assert other != server and rest == [tmp_path, "new", True]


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


def where(topic):
    time.sleep(0.002)
    return os.getpid(), topic


def test_workers_share_a_topic_only_once_all_have_been_begun():
    with contextlib.closing(LocalPool(3, nothing, nothing)) as pool:
        jobs = [(topic,) for _ in range(40) for topic in "abcdefghi"]
        found = pool.map("", where, jobs)
        assert [(topic,) for _, topic in found] == jobs
        assert len(set(found)) <= 9 + 3  # one worker joins a topic, then two do
        assert len(set(pool.map("", where, [("a",)] * 40))) == 3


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
