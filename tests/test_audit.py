"""Checkers: what they may return, what they are handed, and that no run can affect another."""

import collections
import json
import shutil

import numpy as np
import pytest
import torch
from conftest import edit

import mutkern
from mutkern.checkers.function import FunctionChecker, _read_answer

RIGHT = "torch.allclose(kernel(x), x.softmax(-1), rtol=1e-4, atol=1e-8)"


@pytest.fixture
def audit(softmax, write):
    def audit(body, *, head="", arguments="kernel", rule=("short-bound", "cleared-output"), **options):
        text = f"import os, sys, numpy as np, torch\n{head}\n"
        text += f"def check({arguments}):\n    x = torch.randn(3, 200)\n"
        checker = write("checks/checker.py", text + "".join(f"    {line}\n" for line in body.splitlines()))
        return mutkern.run_audit(checker, softmax, rule=rule, **{"device": "cpu", **options})

    return audit


def statuses(report, key="status"):
    return collections.Counter(entry[key] for entry in (*report["mutants"], *report["controls"]))


def verdicts(report):
    return {
        entry["id"]: (entry["status"], entry["how"]) for entry in (*report["mutants"], *report["controls"])
    }


def test_a_checker_that_accepts_everything_detects_nothing(audit, device):
    """Not even crashes, which it swallows, nor stray writes, which only mutkern's instruments see."""
    report = audit(
        "try: kernel(x)\nexcept Exception: pass", rule=("unmasked-*", "inclusive-bound"), device=device
    )
    assert {"stray-write", "crash"} <= {mutant["symptom"] for mutant in report["mutants"]}
    assert report["families"]["boundary"]["faults"] > 5
    assert report["families"]["boundary"]["detected"] == 0


@pytest.mark.parametrize(
    ("body", "how"),
    [
        (f"return {RIGHT}", "rejected"),
        (f"assert {RIGHT}", "rejected"),
        (f"if not {RIGHT}: raise ValueError('no')", "exception"),
    ],
)
def test_how_a_fault_was_detected(audit, body, how):
    report = audit(body)
    assert {mutant["how"] for mutant in report["mutants"] if mutant["status"] == "detected"} == {how}
    assert statuses(report)["accepted"] == 2


def test_crashes_and_hangs_are_detections_and_spare_the_other_verdicts(audit, write_rule, device):
    for name, new in {"spin": "while (n) __syncthreads();", "wild": "y[n * 9999999] = 1;"}.items():
        old = "partial[tid] = own;"  # one place, since each run of a hang takes seconds
        folder = write_rule(f"sync/{name}", old, new, [old, new])
    report = audit(
        f"return {RIGHT}",
        rules=folder,
        rule=("spin", "wild", "double-barrier"),
        jobs=1,
        device=device,
        explain=False,
    )
    hows = {
        (mutant["rule"], mutant["how"]) for mutant in report["mutants"] if mutant["rule"] in ("spin", "wild")
    }
    assert hows == {("spin", "hang"), ("wild", "crash")}
    assert report["complete"]
    assert {control["status"] for control in report["controls"]} == {"accepted"}


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [
        *((a, "accepted") for a in ("True", "None", "np.True_", "torch.tensor(True)", "(True, 'fine')")),
        *((a, "rejected") for a in ("False", "np.False_", "torch.tensor([False])", "(np.False_, 'off')")),
        *((a, "invalid") for a in ("0", "1", "1e-3", "'ok'", "[]", "torch.tensor(1.0)", "(True, False)")),
        *((a, "invalid") for a in ("torch.tensor([True, True])", "(None, 'x')", "np.array([], bool)")),
    ],
)
def test_answers(answer, outcome, tmp_path):
    value = eval(answer, {"np": np, "torch": torch})
    assert _read_answer(value, FunctionChecker(tmp_path, ""))[0] == outcome


def test_numpy_arrays_keywords_and_the_problem(audit):
    body = """\
(x,) = problem.sample(M=3, N=200)
x = (x / 200).numpy()
y = kernel(x=x[::-1])
assert type(y) is np.ndarray and np.array_equal(y[::-1], kernel(np.asfortranarray(x)))
return np.allclose(y[::-1], problem.reference(torch.tensor(x).double()), rtol=1e-4)"""
    assert verdicts(audit(body, arguments="kernel, problem")) == verdicts(audit(f"return {RIGHT}"))


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_arrays_on_the_gpu_are_answered_in_kind(audit, device, library):
    pytest.importorskip(library)
    move, back = (
        ("x.cuda()", "y.cpu()")
        if library == "torch"
        else ("cupy.asarray(x.numpy())", "torch.tensor(y.get())")
    )
    body = f"g = {move}\ny = kernel(g)\nassert type(y) is type(g) and y.device == g.device\n"
    body += f"return torch.allclose({back}, x.softmax(-1), rtol=1e-4, atol=1e-8)"
    assert verdicts(audit(body, head=f"import {library}", device=device)) == verdicts(
        audit(f"return {RIGHT}")
    )


@pytest.mark.gpu
def test_a_checker_that_breaks_the_gpu_itself_does_not_harm_the_next_verdict(audit):
    body = f"ok = {RIGHT}\nif not ok: torch.zeros(1).cuda()[torch.tensor([9]).cuda()]\nreturn ok"
    options = {"rule": ("half-reduction", "wide-exp", "cleared-output"), "device": "cuda", "jobs": 1}
    assert verdicts(audit(body, **options)) == verdicts(audit(f"return {RIGHT}", **options))


def test_a_scalar_may_be_passed_as_a_number(audit, softmax):
    edit(softmax / "problem.py", "inputs={", 'inputs={"heat": Tensor("", Range(1, 2)), ')
    edit(softmax / "problem.py", "(x):\n", "(heat, x):\n    x = x / heat\n")
    for name in ("block.py", "row.py"):
        edit(softmax / name, "kernel(x):\n", "kernel(heat, x):\n    x = x / heat.item()\n")
    report = audit(
        "return np.allclose(kernel(2.0, x.numpy()), (x / 2).softmax(-1).numpy())", rule="wrong-exp-base"
    )
    assert statuses(report) == {"detected": 3}


@pytest.mark.parametrize("array", ["torch.full((1000,), torch.nan)", "np.full(1000, np.nan, 'f4')"])
def test_a_checkers_own_guard_band_works(audit, array):
    body = f"memory = {array}\nmemory[:200] = 1\n"
    body += "return bool(np.isfinite(np.asarray(kernel(memory[:200][None]))).all())"
    assert statuses(audit(body, rule="unmasked-load")) == {"detected": 2}


def test_a_verdict_depends_on_neither_jobs_nor_history(audit, write, device):
    """The checker rejects whenever it finds a trace of an earlier run, and draws its size at random."""
    write("checks/helper.py", "runs = []")
    write("elsewhere/far.py", "runs = []")
    head = "import builtins, random, helper\n"
    head += "sys.path.append(os.path.dirname(__file__) + '/../elsewhere')\nruns = []"
    body = """\
import far
clean = not (runs or helper.runs or far.runs or 'SEEN' in os.environ or hasattr(builtins, 'seen'))
clean &= torch.get_default_dtype() == torch.float32 and torch.is_grad_enabled() and callable(torch.tanh)
clean &= os.getcwd() != '/' and not torch.are_deterministic_algorithms_enabled()
draws = random.randrange(2), np.random.randint(2), torch.randint(2, ()), np.random.default_rng().integers(2)
x = torch.randn(3, 200)
ok = torch.allclose(kernel(x), x.softmax(-1), rtol=1e-4, atol=1e-8)
runs.append(1), helper.runs.append(1), far.runs.append(1)
os.environ['SEEN'], builtins.seen, torch.tanh = '1', True, None
torch.set_default_dtype(torch.float64), torch.set_grad_enabled(False), os.chdir('/')
torch._C._set_deterministic_algorithms(True)
return clean and ok, str([int(draw) for draw in draws])"""
    serial, parallel = (audit(body, head=head, jobs=jobs, device=device) for jobs in (1, 3))
    assert serial == parallel
    assert verdicts(serial) == verdicts(audit(f"return {RIGHT}", device=device))
    assert (
        len(
            {
                entry["reason"]
                for entry in (*serial["mutants"], *serial["controls"])
                if entry["how"] or entry["benign"]
            }
        )
        == 1
    )


def test_an_unwritten_output_never_holds_an_earlier_answer(audit, write_rule, device):
    folder = write_rule("boundary/no-launch", "launch($$_);", "", ["launch(x)", "pass"], language="python")
    body = "for _ in range(20): x.softmax(-1)\ny = kernel(x)\n"
    body += "return torch.allclose(y, x.softmax(-1)), f'{y.abs().max()}'"
    (mutant,) = audit(body, rules=folder, rule="no-launch", jobs=1, device=device)["mutants"]
    assert (mutant["status"], mutant["reason"]) == ("detected", "0.0")


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ("os._exit(1)", "the worker process died"),
        ("raise MemoryError", "MemoryError"),
        ("torch.empty(2**60, dtype=torch.uint8)", "can't allocate memory"),
        ("return 0", "check() returned 0"),
        ("__import__('time').sleep(1000)", "no answer within"),
    ],
)
def test_trouble_in_the_checker_is_an_error_not_a_detection(audit, trouble, reason):
    report = audit(f"if not {RIGHT}: {trouble}", rule=("half-reduction", "cleared-output"), timeout=6)
    (mutant,) = report["mutants"]
    assert mutant["status"] == "error" and reason in mutant["reason"]
    assert not report["complete"]
    assert statuses(report)["accepted"] == 2


def test_a_bitwise_checker_kills_controls_and_earns_nothing_for_a_rejected_original(softmax, write, command):
    write(
        "first.py",
        "import torch\ndef check(kernel):\n    y = kernel(torch.randn(3, 200))\n"
        "    open('outputs', 'a').write(str(hash(y.numpy().tobytes())) + '\\n')",
    )
    options = ("--corpus", softmax, "--device", "cpu", "-j", 1, "--rule")
    command("audit", "first.py", *options, "capped-tile")
    bits = (softmax.parent / "outputs").read_text().split()[0]  # those of the CUDA original
    write(
        "bitwise.py",
        f"import torch\ndef check(kernel):\n"
        f"    return hash(kernel(torch.randn(3, 200)).numpy().tobytes()) == {bits}",
    )
    result = command(
        "audit", "bitwise.py", *options, "split-exp", "--rule", "reversed-sum", "--rule", "double-barrier"
    )
    assert "WARNING: the checker rejects the correct row.py" in result.stdout
    report = json.loads((softmax.parent / "mutkern.out" / "report.json").read_text())
    assert {(m["file"], m["status"]) for m in report["mutants"]} == {
        ("block.cu", "detected"),
        ("row.py", "skipped"),
    }
    assert {(c["rule"], c["status"]) for c in report["controls"]} == {
        ("reversed-sum", "rejected"),
        ("double-barrier", "accepted"),
    }


def test_an_audit_leaves_the_corpus_and_the_checkers_folder_as_they_were(audit, softmax, write, tmp_path):
    def snapshot():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    (softmax / "witnesses.json").unlink()
    write("checks/helper.py", "")
    before = snapshot()
    assert statuses(audit(f"return {RIGHT}", head="import helper", rule="split-exp")) == {"missed": 3}
    assert snapshot() == before | {
        tmp_path / "checks/checker.py": (tmp_path / "checks/checker.py").read_bytes()
    }


def test_a_corpus_of_several_problems_and_a_sample_of_it(softmax, tmp_path):
    other = shutil.copytree(softmax, tmp_path / "other")
    with pytest.raises(mutkern.MutkernError, match="the name softmax is taken"):
        mutkern.list_mutants(tmp_path)
    (other / "problem.py").write_text((other / "problem.py").read_text().replace('"softmax"', '"second"'))
    small, large = (
        mutkern.run_audit(softmax / "checker.py", tmp_path, rule="drop-*", sample=size, seed=1, device="cpu")
        for size in (3, 10)
    )
    assert (len(small["mutants"]), len(large["mutants"])) == (3, 10)
    assert verdicts(small).keys() < verdicts(large).keys()
    assert {(m["problem"], m["file"].partition("/")[0]) for m in large["mutants"]} == {
        ("softmax", "my corpus"),
        ("second", "other"),
    }


def test_a_checker_can_compare_with_the_original(softmax, write):
    checker = write(
        "same_bits.py",
        """
        import torch

        def check(kernel, original):
            x = torch.randn(4, 200)
            return torch.equal(kernel(x), original(x))
        """,
    )
    report = mutkern.run_audit(checker, softmax, rule=["half-exp", "wide-exp"], device="cpu", explain=False)
    assert {mutant["status"] for mutant in report["mutants"]} == {"detected"}
    assert "rejected" in {control["status"] for control in report["controls"]}
    assert {original["status"] for original in report["originals"]} == {"accepted"}
