"""Hopper kernels: they run on a GPU of sm_90, their faults never reach it, and elsewhere they are skipped."""

import contextlib
import functools
import subprocess
import time
from dataclasses import replace
from types import SimpleNamespace

import hopper_kernels
import pytest
import torch
from conftest import ROOT
from hopper_kernels import CORRECT, PROBLEMS, SURVIVED, WRONG, WRONG_PIPELINES
from triton import knobs

import mutkern
from mutkern.corpus.recipe import SCHEDULES
from mutkern.device import any_broken, choose, open_device
from mutkern.device.base import InvalidLaunch, KernelCrash, KernelHang, NotSimulated, RunOptions
from mutkern.device.runner import MIN_STEP_LIMIT, Runner
from mutkern.ptx import instrument, syntax
from mutkern.witness.context import warm_up
from mutkern.workers.local import LocalPool

X = [float(i) for i in range(1, 257)]
DESCRIPTORS = """
import torch, triton, triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

@triton.jit
def _double(x, y, ROWS: tl.constexpr):
    row = tl.program_id(0) * ROWS
    y.store([row, 0], x.load([row, 0]) * 2)

def double(x):
    y = torch.empty_like(x)
    described = [TensorDescriptor.from_tensor(tensor, [16, 32]) for tensor in (x, y)]
    _double[(triton.cdiv(len(x), 16),)](*described, ROWS=16)
    return y
"""
DESCRIPTORS_TEST = """
import torch
from ops import double

def test_double():
    x = torch.randn(32, 32, device="cuda")
    assert torch.equal(double(x), 2 * x)
"""


def attempt(target, program, problem=None, schedule="ordinary"):
    """The output or the error, whether the GPU can go on, and the seconds of a second run."""
    inputs = PROBLEMS[problem].problem.sample() if problem else [torch.tensor(X)]  # no job may hold tensors
    runner = Runner(program, device := open_device(target))
    options = RunOptions(sanitize=True, schedule=schedule, step_limit=MIN_STEP_LIMIT)
    for _ in range(2):
        start = time.monotonic()
        try:
            result = runner(inputs, options)[0]
        except (KernelCrash, KernelHang) as error:
            result = str(error)
        if device.is_broken():
            return result, False, 0.0
    return result.tolist() if isinstance(result, torch.Tensor) else result, True, time.monotonic() - start


@pytest.fixture(scope="module")
def hopper():
    if obstacle := (target := choose("cuda")).lacks(90):
        pytest.skip(obstacle)
    with contextlib.closing(LocalPool(1, functools.partial(warm_up, target), any_broken)) as pool:
        yield lambda *arguments: pool.map("", attempt, [(target, *arguments)])[0]


@pytest.mark.gpu
@pytest.mark.parametrize("name", CORRECT | SURVIVED)
def test_the_guards_change_no_result(hopper, name):
    for schedule in SCHEDULES:
        assert hopper((CORRECT | SURVIVED)[name], None, schedule)[:2] == (X, True)


@pytest.mark.gpu
def test_shared_memory_is_poisoned_in_each_block_of_a_cluster(hopper):
    program = hopper_kernels.in_cluster("if (t % 2 == other) y[t] = isnan(((volatile float*)s)[t]) * x[t];")
    assert hopper(program)[:2] == (X, True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", WRONG)
def test_a_fault_is_reported_at_once_and_never_reaches_the_hardware(hopper, name):
    program, message = WRONG[name]
    result, can_go_on, seconds = hopper(program)
    assert can_go_on and message in result and seconds < 2


def edited_pipeline(name):
    problem, old, new, _ = WRONG_PIPELINES[name]
    original = PROBLEMS[problem].originals[0]
    source = dict(original.sources)["kernels.cu"]
    assert old in source
    return original.edited("kernels.cu", source.replace(old, new)), problem


@pytest.mark.gpu
@pytest.mark.parametrize("name", WRONG_PIPELINES)
def test_a_pipeline_can_be_stopped_in_the_middle(hopper, name):
    result, can_go_on, seconds = hopper(*edited_pipeline(name))
    assert can_go_on and WRONG_PIPELINES[name][-1] in result and seconds < 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROBLEMS)
def test_a_sample_of_the_witnesses_replays(hopper, name):
    report = mutkern.run_audit("strict", PROBLEMS[name].folder, sample=20, device="cuda", explain=False)
    assert report["complete"] and sum(m["status"] in ("detected", "missed") for m in report["mutants"]) >= 10
    assert not [control for control in report["excluded_controls"] if control["status"] == "invalid-control"]


def kernels_of(program, inputs):
    kernels = []
    device = SimpleNamespace(
        arch=90, capability=90, shared_limit=227 * 1024, load=lambda k: kernels.append(k) or (lambda *_: 0)
    )
    Runner(program, device)(inputs, RunOptions())
    return kernels


def assert_assembles(kernel, folder, *options):
    module = syntax.parse(kernel.ptx)
    text = instrument.instrument(replace(module, version=min(module.version, (8, 7))), *options).text
    (path := folder / "kernel.ptx").write_text(text)
    words = [knobs.nvidia.ptxas.path, "-O1", "-arch", "sm_90a", path, "-o", f"{path}.cubin"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "try_wait" not in text


@pytest.mark.parametrize(("name", "index"), [("gemm", 0), ("gemm", 2), ("attention", 1)])
def test_nvidias_assembler_accepts_the_guarded_pipelines(tmp_path, name, index):
    (kernel,) = kernels_of(PROBLEMS[name].originals[index], PROBLEMS[name].problem.sample())
    assert "wgmma.mma_async" in kernel.ptx and "cp.async.bulk.tensor" in kernel.ptx
    assert_assembles(kernel, tmp_path, True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("bulk copy", (True, True)),
        ("tensor copy", (False,)),
        ("cluster by directive", (True,)),
        ("store to another block", (True,)),
    ],
)
def test_nvidias_assembler_accepts_the_other_guards(tmp_path, name, options):
    assert_assembles(*kernels_of(CORRECT[name], [torch.tensor(X)]), tmp_path, *options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_map": "strides=(33, 1)"}, "argument 3 of k is an invalid tensor map: its strides must be"),
        ({"tensor_map": "swizzle=64"}, "must not be wider than its swizzle"),
        ({"tensor_map": "shape=(0, 32)"}, "its sizes must be from 1"),
        ({"launch": "cluster=4"}, r"grid \(2, 1, 1\), cluster \(4, 1, 1\)"),
    ],
)
def test_a_launch_that_cuda_would_refuse_is_refused_with_the_reason(options, message):
    with pytest.raises(InvalidLaunch, match=message):
        kernels_of(hopper_kernels.cuda("", **options), [torch.tensor(X)])


def test_the_simulator_refuses_a_tensor_map_without_blaming_the_kernel():
    with pytest.raises(NotSimulated, match="need a GPU of sm_90"):
        Runner(hopper_kernels.cuda(""), open_device(choose("cpu")))([torch.tensor(X)], RunOptions())


def test_without_such_a_gpu_the_problems_are_skipped_with_the_reason(command):
    corpus = ROOT / "corpora" / "hopper" / "gemm"
    result = command("audit", "strict", "--corpus", corpus, "--sample", 3, "--device", "cpu", "-j", 1)
    assert "hopper_gemm was skipped: it needs a GPU of sm_90" in result.stdout
    assert "Mutants outside the rates: 3 skipped" in result.stdout and result.returncode == 0


def test_a_library_with_tensor_descriptors_is_audited(write, device):
    ops, test = write("ops.py", DESCRIPTORS), write("test_ops.py", DESCRIPTORS_TEST)
    with contextlib.chdir(ops.parent):
        report = mutkern.audit_library(test, mutate=ops, rule="one-tile-grid", device=device, explain=False)
    assert [original["status"] for original in report["originals"]] == ["accepted"]
    assert [mutant["status"] for mutant in report["mutants"]] == ["detected"]
