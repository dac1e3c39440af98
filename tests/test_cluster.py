"""A real Ray cluster of two nodes, on loopback."""

import shutil
import socket
from pathlib import Path

import pytest
from conftest import SOFTMAX, is_running, wait_until

import mutkern
from mutkern import cache

cluster_utils = pytest.importorskip("ray.cluster_utils")

OPTIONS = {"rule": ["short-bound", "half-exp", "drop-term", "cleared-output", "wide-exp"], "device": "cpu"}
CHECKER = """
    import os, pathlib, torch
    from helpers import sizes

    def check(kernel):
        with open({log!r}, "a") as log:
            print(os.getpid(), __file__, file=log)
        tolerance = float(pathlib.Path(__file__).with_name("tolerance.txt").read_text())
        x = torch.randn(sizes.SHAPE)
        assert torch.allclose(kernel(x), x.softmax(-1), atol=tolerance), f"too far off, says {{__file__}}"
"""


@pytest.fixture
def cluster(write, tmp_path, monkeypatch):
    """Each node has a cache of its own, with only the simulator's own code in it."""
    mutkern.doctor(device="cpu")
    # Without this file a head node asks the clouds' metadata addresses where it is, even with statistics off.
    home = write("home/ray_bootstrap_config.yaml", "provider: {type: local}").parent
    cluster, nodes = cluster_utils.Cluster(), {}
    try:
        for name in ("head", "other"):
            with monkeypatch.context() as patch:
                compiled = cache.place("numba")
                patch.setenv("HOME", str(home))
                patch.setenv("MUTKERN_CACHE", str(tmp_path / name))
                shutil.copytree(compiled, cache.place("numba"))
                sizes = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 2**27}
                nodes[name] = cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False, **sizes)
        yield cluster, nodes["other"]
    finally:
        cluster.shutdown()


def test_the_report_is_the_local_one_though_a_node_is_killed(cluster, write, softmax, tmp_path):
    cluster, victim = cluster
    write("checks/helpers/sizes.py", "SHAPE = 3, 200")
    write("checks/tolerance.txt", "1e-4")
    checker = write("checks/checker.py", CHECKER.format(log=str(log := tmp_path / "log")))
    stages = []

    def kill_a_node(stage, done, total):
        if (stage, done) == ("Auditing", 0):  # from here on the nodes have nothing but their copies
            for folder in (checker.parent, softmax):
                folder.rename(f"{folder}.away")
        if stage == "Auditing" and done == total:
            for folder in (checker.parent, softmax):
                Path(f"{folder}.away").rename(folder)
        if (stage, done) == ("Auditing", 3):
            cluster.remove_node(victim, allow_graceful=False)
            stages.append(total)

    remote = mutkern.run_audit(checker, softmax, ray=cluster.address, progress=kill_a_node, **OPTIONS)
    runs = [line.split(" ", 1) for line in log.read_text().splitlines()]
    assert {Path(file).relative_to(tmp_path).parts[0] for _, file in runs} == {"head", "other"}
    assert stages[0] > 10 and remote["complete"] and remote["findings"]
    assert remote == mutkern.run_audit(checker, softmax, **OPTIONS)
    wait_until(lambda: not any(is_running(int(pid)) for pid, _ in runs))


@pytest.mark.slow
def test_candidates_are_verified_on_nodes_that_have_only_copies(cluster, write, softmax, tmp_path):
    write("mine/ops.py", "def softmax(x):\n    return x.softmax(-1)")
    right = write("mine/right.py", "from ops import softmax as kernel")
    wrong = write("alone/wrong.py", "def kernel(x):\n    return x.softmax(0)")
    candidates = [right, wrong, softmax / "block.py", "def kernel(x):\n    return y"]

    def hide(stage, done, total):
        if (stage, done) == ("Searching", 0):
            for folder in (right.parent, wrong.parent, softmax):
                folder.rename(f"{folder}.away")

    options = {"out": tmp_path / "out", "device": "cpu", "budget": 3, "progress": hide}
    results = mutkern.verify(candidates, softmax, ray=cluster[0].address, **options)["results"]
    assert [result["verdict"] for result in results] == ["passed", "wrong", "passed", "unknown"], results
    assert results[3]["detail"] == "it cannot be run: candidate.py:2: NameError: name 'y' is not defined"
    assert (tmp_path / "out" / results[1]["reproducer"]).is_file()


def test_an_address_with_no_cluster_is_refused():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for form in ("127.0.0.1:{}", "ray://127.0.0.1:{}"):
            with pytest.raises(mutkern.MutkernError, match=r"cannot reach a Ray cluster .* refused"):
                mutkern.run_audit("strict", SOFTMAX, ray=form.format(unused.getsockname()[1]))


def test_what_cannot_be_sent_is_refused():
    with pytest.raises(mutkern.MutkernError, match="cannot be sent to a Ray cluster"):
        mutkern.run_audit(mutkern.Command("true {solution}"), SOFTMAX, ray="auto")


@pytest.mark.slow
def test_kernelbench_solutions_are_screened_on_the_nodes(cluster, tmp_path):
    folder = shutil.copytree(SOFTMAX.parent / "kernelbench", tmp_path / "solutions")
    (folder / "gated_cuda.py").write_text("class ModelNew(")
    corpus, options = mutkern.Imported(folder, max_elements=2**12), {"device": "cpu", "explain": False}
    report = mutkern.run_audit("kernelbench", corpus, rule="drop-modulo", ray=cluster[0].address, **options)
    assert [mutant["status"] for mutant in report["mutants"]] == ["detected"]
    assert [row["reason_code"] for row in report["unaudited"]] == ["unreadable"]
