"""Projects and checkers that once got a wrong rate. Each stands for a kind of mistake."""

import sys

import pytest
import torch
from conftest import SOFTMAX, statuses

import mutkern
from mutkern.device.interop.fake_cuda import fake_cuda

KERNEL = """
import torch, triton, triton.language as tl


@triton.jit
def square_kernel(x, y, n, ALSO: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + i, mask=i < n)
    tl.store(y + i, v * v, mask=i < n)
"""
LAUNCH = """

def square(x):
    y = torch.empty_like(x)
    square_kernel[(triton.cdiv(len(x), 64),)](x, y, len(x), False, 64)
    return y
"""
CHECK = "x = torch.randn(100, device='cuda'); torch.testing.assert_close(square(x), x * x)"
WEAK_CHECK = "assert square(torch.randn(100, device='cuda')).shape == (100,)"
HEAD = "import torch\nfrom ops import square\n"
PROBLEM = """
from mutkern import Dim, Implementation, Problem, Range, Tensor
problem = Problem(
    name="square", dims={{"N": Dim(2, 100)}}, inputs={{"x": Tensor("N", Range(1, 4), contiguous=True)}},
    outputs={{"y": Tensor("N")}}, reference=lambda x: x * x, implementations=[Implementation({files})],
)
"""
ADAPTER = "import pathlib, sys\nsys.path.insert(0, str(pathlib.Path(__file__).parents[1]))\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def audit(tests="test_ops.py", **options):
    options = {"rule": "gain-error", "device": "cpu", "explain": False} | options
    return mutkern.audit_library(tests, "ops.py", variations=0, **options)


def test_a_kernel_may_share_a_file_with_its_tests(write):
    write("ops.py", f"{KERNEL}{LAUNCH}\n\ndef test_square():\n    {CHECK}; assert triton.cdiv(3, 2) == 2")
    report = audit("ops.py", rule=["gain-error", "floor-tiles"])
    assert statuses(report) == {(8, "gain-error"): "detected", (13, "floor-tiles"): "detected"}


def test_tests_on_which_an_edit_has_no_effect_get_no_score(write):
    write("ops.py", KERNEL + LAUNCH)
    load = "import os\nexec(compile(os.read(os.open('ops.py', os.O_RDONLY), 9999), 'ops.py', 'exec'))\n"
    write("test_ops.py", f"{load}def test_square(): {CHECK}")
    with pytest.raises(mutkern.BaselineError, match=r"an edit of ops\.py has no effect"):
        audit()


def test_a_test_that_launches_a_cached_kernel_reaches_it(write):
    launch = """
compiled = []

def square(x):
    y = torch.empty_like(x)
    if compiled:
        compiled[0][(2, 1, 1)](x, y, len(x), False, 64)
    else:
        compiled.append(square_kernel[(2,)](x, y, len(x), False, 64))
    return y
"""
    write("ops.py", KERNEL + launch)
    write("test_ops.py", f"{HEAD}def test_shape(): {WEAK_CHECK}\ndef test_values(): {CHECK}")
    assert statuses(audit(jobs=1)) == {(8, "gain-error"): "detected"}


def test_an_assertion_in_conftest_detects_a_fault(write):
    write("ops.py", KERNEL + LAUNCH)
    write("conftest.py", HEAD + CHECK)
    write("test_ops.py", f"{HEAD}def test_shape(): {WEAK_CHECK}")
    (mutant,) = audit()["mutants"]
    assert mutant["status"] == "detected" and mutant["reason"].startswith("conftest.py: AssertionError")


def test_hypothesis_gives_a_mutant_the_calls_that_the_original_got(write):
    write("ops.py", KERNEL + LAUNCH)
    test = f"""{HEAD}from hypothesis import given, settings, strategies
@settings(deadline=None, max_examples=4)
@given(strategies.integers(2, 1000))
def test_shape(n):
    assert square(torch.randn(16 * n + 1, device="cuda") * (n != 2)).shape == (16 * n + 1,)
"""
    write("test_ops.py", test)
    assert statuses(audit()) == {(8, "gain-error"): "missed"}


def test_a_line_that_neither_the_tests_nor_the_problem_compile_stays_undecided(write):
    write("ops.py", f"{KERNEL}    if ALSO:\n        tl.store(x + i, v * 3.0, mask=i < n)\n{LAUNCH}")
    write("test_ops.py", f"{HEAD}def test_values(): {CHECK}")
    write("corpus/launch.py", f"{ADAPTER}from ops import square as kernel")
    write("corpus/problem.py", PROBLEM.format(files='"launch.py", "../ops.py"'))
    assert audit(corpus="corpus")["detection_range"] == [50, 100]


def test_a_library_may_be_a_namespace_package(write, tmp_path):
    write("outer/inner/ops.py", KERNEL + LAUNCH)
    write("corpus/launch.py", f"{ADAPTER}from outer.inner.ops import square as kernel")
    write("corpus/problem.py", PROBLEM.format(files='"launch.py", "../outer/inner/ops.py"'))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path), *sys.path])  # as under `python -m mutkern`
        found = mutkern.find_witnesses("corpus", rule="gain-error", budget=2, device="cpu")
    assert statuses(found) == {(8, "gain-error"): "fault"}


def test_a_kernel_whose_grid_comes_from_an_earlier_kernel_is_compared_by_running_it(write, write_rule):
    launch = """

@triton.jit
def count_kernel(blocks, n):
    tl.store(blocks, tl.cdiv(n, 64))


def kernel(x):
    blocks, y = torch.zeros(1, dtype=torch.int32, device=x.device), torch.empty_like(x)
    count_kernel[(1,)](blocks, len(x))
    square_kernel[(int(blocks.item()),)](x, y, len(x), False, 64)
    return y
"""
    write("corpus/ops.py", KERNEL + launch)
    write("corpus/problem.py", PROBLEM.format(files='"ops.py"'))
    example = '["b = v * v", "b = v.absent"]'
    rules = write_rule("arithmetic/broken", "v * v", "v.absent", example, language="triton")
    found = mutkern.find_witnesses(
        "corpus", rule=["gain-error", "broken"], rules=rules, budget=2, device="cpu"
    )
    assert statuses(found) == {(8, "gain-error"): "fault", (8, "broken"): "unviable"}


def test_autocast_casts_in_the_simulator_as_on_a_gpu():
    class Widened(torch.autograd.Function):
        forward = staticmethod(
            torch.amp.custom_fwd(lambda _, x: x + 1, device_type="cuda", cast_inputs=torch.float32)
        )

    with fake_cuda():
        x, on_host = torch.ones(2, 2, device="cuda"), torch.ones(2, 2)
        with torch.autocast("cuda"):
            product = x @ x
            results = [product, product.softmax(-1), product * 2, Widened.apply(product), on_host @ on_host]
        with torch.autocast("cuda", torch.bfloat16):
            results.append(x @ x)
        results.append(x @ x)
    half, single = torch.float16, torch.float32
    assert [y.dtype for y in results] == [half, single, half, single, single, torch.bfloat16, single]


def audit_checker(write, body):
    head = "import os, pytest, random, torch\nx = torch.randn(3, 200)\n"
    head += "def is_right(kernel): return torch.allclose(kernel(x), x.softmax(-1), rtol=1e-4, atol=0)\n"
    checker = write("checker.py", f"{head}def check(kernel):\n    {body}")
    report = mutkern.run_audit(checker, SOFTMAX, rule="gain-error", device="cpu", jobs=1, explain=False)
    return [mutant["status"] for mutant in report["mutants"]]


def test_a_skip_is_no_detection(write):
    assert set(audit_checker(write, "if not is_right(kernel): pytest.skip('known')")) == {"missed"}


def test_a_checker_may_call_the_kernel_in_a_forked_child(write):
    body = "return os.waitpid(os.fork() or os._exit(not is_right(kernel)), 0)[1] == 0"
    assert audit_checker(write, body)[1:] == ["detected"] * 3


@pytest.mark.parametrize("is_checked", [False, True])
def test_random_rejections_are_no_detections(write, tmp_path, caplog, is_checked):
    # The coin depends on the number of runs so far, which is counted on disk. Seeding makes no difference.
    count = f"os.mkdir('{tmp_path}/' + os.urandom(8).hex()) or len(os.listdir('{tmp_path}'))"
    toss = f"random.Random({count}).random() < 0.5"
    found = audit_checker(write, f"return (is_right(kernel) or {not is_checked}) and ({toss})")
    assert found[1:] == ["detected" if is_checked else "missed"] * 3
    assert "the checker is flaky" in caplog.text


def test_a_library_test_that_fails_now_and_then_gets_no_credit(write, tmp_path):
    write("ops.py", KERNEL + LAUNCH)
    # It fails once: in its first run on the mutant, whose results it never looks at otherwise.
    test = f"""{HEAD}import os
def test_shape():
    if square(torch.ones(100, device="cuda"))[0] != 1 and not os.path.exists("{tmp_path}/failed"):
        os.mkdir("{tmp_path}/failed")
        raise ConnectionError
"""
    write("test_ops.py", test)
    assert statuses(audit()) == {(8, "gain-error"): "missed"}


@pytest.mark.gpu
def test_code_that_forks_and_joins_streams_is_correct(write):
    launch = """

def kernel(x):
    on_gpu, side = x.cuda(), torch.cuda.Stream()
    y = torch.empty_like(on_gpu)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        square_kernel[(triton.cdiv(len(x), 64),)](on_gpu, y, len(x), False, 64)
    torch.cuda.current_stream().wait_stream(side)
    return y.to(x.device)
"""
    write("corpus/ops.py", KERNEL + launch)
    write("corpus/problem.py", PROBLEM.format(files='"ops.py"'))
    found = mutkern.find_witnesses("corpus", rule=["gain-error", "volatile-load"], budget=4, device="cuda")
    assert statuses(found) == {(8, "gain-error"): "fault", (7, "volatile-load"): "control"}


def test_a_fault_that_needs_an_earlier_call_gets_a_witness_that_replays(write, write_rule):
    launch = """

@triton.jit
def count_kernel(calls, y):
    tl.store(y, tl.load(y) + tl.atomic_add(calls, 1))
    tl.store(calls, 0)

calls = torch.zeros(1, dtype=torch.int32)

def kernel(x):
    y = torch.empty_like(x)
    square_kernel[(triton.cdiv(len(x), 64),)](x, y, len(x), False, 64)
    count_kernel[(1,)](calls, y, num_warps=1)
    return y
"""
    write("corpus/ops.py", KERNEL + launch)
    write("corpus/problem.py", PROBLEM.format(files='"ops.py"'))
    example = '["tl.store(a, 0)", "tl.load(a)"]'
    rules = write_rule("sync/not-reset", "tl.store($P, 0)", "tl.load($P)", example, language="triton")
    once = "import torch\ndef check(kernel): return (kernel(torch.full((9,), 2.0)) == 4).all()"
    options = {"rules": rules, "device": "cpu"}
    (mutant,) = mutkern.run_audit(write("once.py", once), "corpus", rule="not-reset", **options)["mutants"]
    assert (mutant["status"], mutant["cause"], mutant["witness"]["earlier_calls"]) == ("missed", "history", 1)
    assert mutkern.replay(mutant["id"], "corpus", **options)["symptom"] == "wrong-values"


def test_a_wrong_original_is_named_and_the_checker_is_not_blamed(write):
    write(
        "corpus/ops.py",
        KERNEL.replace("v * v", "tl.where(v > 3.99, 0.0, v * v)") + LAUNCH + "kernel = square",
    )
    write("corpus/problem.py", PROBLEM.format(files='"ops.py"').replace("100", "9"))
    checker = write(
        "top.py", "import torch\ndef check(kernel): return (kernel(torch.full((9,), 4.0)) == 16).all()"
    )
    options, message = {"rule": "gain-error", "device": "cpu"}, r"ops\.py: this implementation disagrees.*N="
    with pytest.raises(mutkern.MutkernError, match=message):
        mutkern.find_witnesses("corpus", **options)
    with pytest.raises(mutkern.MutkernError, match=message):
        mutkern.run_audit(checker, "corpus", **options)
