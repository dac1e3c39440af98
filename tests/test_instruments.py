"""What keeps a wrong kernel from harming a GPU, and a failing GPU from changing a verdict."""

import contextlib
import functools
import json
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest
import small_kernels
import torch
from conftest import ROOT, SOFTMAX
from instrumented import Caught, InstrumentedSimulator
from small_kernels import cuda, triton
from triton import knobs

from mutkern.compile.triton import warm_up as warm_up_triton
from mutkern.corpus.loader import load_problem
from mutkern.device import any_broken, choose, open_device
from mutkern.device.base import SIMULATED_ARCH, KernelCrash, RunOptions, StepLimitReached
from mutkern.device.gpu import watchdog
from mutkern.device.runner import Runner, as_tuple
from mutkern.ptx import instrument, syntax
from mutkern.selection import Catalogue
from mutkern.witness import candidates
from mutkern.witness.context import warm_up
from mutkern.workers.local import LocalPool

X = [float(i) for i in range(1, 65)]
COPY = cuda("y[t] = x[t];")
SHARED = "(unsigned)__cvta_generic_to_shared((void*)s)"
ASYNC_COPY = 'asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2; cp.async.wait_all;"'
ASYNC_COPY += f' :: "r"({SHARED} + {{}}), "l"({{}}), "r"({{}}) : "memory"); y[t] = x[t];'
MATRIX = 'unsigned r; asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{%0}}, [%1];"'
MATRIX += f' : "=r"(r) : "r"({SHARED} + {{}})); y[t] = x[t] + r;'
LOCAL_ARRAY = "float a[8]; for (int i = 0; i < 8; ++i) a[i] = x[t]; "
READER = "struct F { static __noinline__ __device__ float f(float* p) { return *p; } }; "
CRASHING = [
    cuda("y[t + 100000000] = 1;"),
    cuda("y[t] = x[t - 100000000];"),
    cuda("y[t] = x[(1ll << 58) + t];"),
    cuda("y[t] = x[(1ll << 44) + t];"),
    cuda("y[t] = *(x[0] > 0 ? (float*)nullptr + t : x);"),
    cuda(LOCAL_ARRAY + "y[t] = a[int(x[t]) * 1000];"),
    cuda(LOCAL_ARRAY + "float* p = x[t] > 10 ? x : a; y[t] = p[1000];"),
    cuda("volatile float* p = x[t] > 10 ? x : s; y[t] = p[50000];"),
    cuda("static __device__ float g[64]; ((volatile float*)g)[t * 1000000] = 1;"),
    cuda("y[t] = *(float*)((char*)x + int(x[0]));"),
    cuda("((float4*)(y + int(x[0])))[t] = ((float4*)x)[t];"),
    cuda("atomicAdd(y + 100000000, 1);"),
    cuda("y[t] = s[t + 1];"),
    cuda("s[t - 2000] = 1;"),
    cuda("y[t] = *(volatile float*)((char*)s + int(x[0]));"),
    cuda("atomicAdd((int*)s + 64 + t, 1);"),
    cuda("for (int i = 0; x[0]; ++i) s[i] = 1;"),  # it also passes the step limit
    cuda("if (t == 40) __trap(); y[t] = 1;"),
    cuda("assert(x[t] < 0);"),
    cuda("struct F { static __noinline__ __device__ void f(float* p) { *p = 1; } }; F::f(y + 100000000);"),
    cuda(ASYNC_COPY.format("4 * t + 4", "x + t", 4)),
    cuda(ASYNC_COPY.format("4 * t", "x + 100000000", 4)),
    cuda(MATRIX.format("t * 16 + 8")),
    cuda(MATRIX.format("(t % 32 == 7) * 256")),
    triton("tl.store(y + t + 100000000, 1.0, t == 5)"),
]
HARMLESS = [
    cuda("s[63 - t] = x[t]; y[t] = s[63 - t];"),
    cuda("y[t] = x[t] + x[t + 64] + s[t - 64];"),
    cuda("static __device__ float g[64]; ((volatile float*)g)[t] = x[t]; y[t] = ((volatile float*)g)[t];"),
    cuda(LOCAL_ARRAY + "a[int(x[0]) + 7] = a[-int(x[0])]; y[t] = a[t % 8];"),
    cuda(LOCAL_ARRAY + "float* p = x[t] > 10 ? x + t : a + t % 8; y[t] = *p;"),
    cuda(LOCAL_ARRAY + READER + "y[t] = F::f(x[t] > 10 ? x + t : a + t % 8);"),
    cuda("s[t] = x[t]; volatile float* p = x[t] > 10 ? x : s; y[t] = p[t];"),
    cuda(ASYNC_COPY.format("4 * t", "x + t + (t & 1) * 100000000", "t & 1 ? 0 : 4")),
    cuda(MATRIX.format("(t % 32 < 8 ? 16 * (t % 8) : 99999)")),
    triton("tl.store(y + t, tl.load(x + t) + tl.load(x + t + 100000000, tl.load(x + t) < 0, 0.0))"),
]


def wmma(space, address, stride):
    outputs = ", ".join(f'"=f"(r[{i}])' for i in range(8))
    load = f"wmma.load.c.sync.aligned.row.m16n16k16.{space}.f32 {{%0,%1,%2,%3,%4,%5,%6,%7}}, [%8], %9;"
    return cuda(
        f'float r[8]; asm("{load}" : {outputs} : {address}, "r"({stride})); y[t] = x[t] + (r[0] == 0.5f);'
    )


WMMA = {
    wmma("global", '"l"(x)', "8 * int(x[0])"): True,
    wmma("global", '"l"(x)', "10000000 * int(x[0])"): False,
    wmma("shared", f'"r"({SHARED})', "int(x[0]) - 1"): True,
    wmma("shared", f'"r"({SHARED})', "1000 * int(x[0])"): False,
}


def attempt(target, program):
    """The output or the exception, and whether the device can go on."""
    device = InstrumentedSimulator(SIMULATED_ARCH) if target.device == "cpu" else open_device(target)
    try:
        result = Runner(program, device, Runner(COPY, device))([torch.tensor(X)], RunOptions())[0].tolist()
    except (KernelCrash, StepLimitReached) as error:
        result = error
    reached_hardware = (
        target.device == "cpu" and isinstance(result, KernelCrash) and type(result) is not Caught
    )
    return result, not (reached_hardware or device.is_broken())


@pytest.fixture(scope="module")
def work(device):
    target = choose(device)
    with contextlib.closing(LocalPool(1, functools.partial(warm_up, target), any_broken)) as pool:
        yield lambda function, *arguments: pool.map("", function, [(target, *arguments)])[0]


@pytest.mark.parametrize("program", CRASHING)
def test_a_crash_is_reported_and_never_reaches_the_hardware(work, program):
    result, can_go_on = work(attempt, program)
    assert isinstance(result, KernelCrash) and can_go_on


@pytest.mark.parametrize("program", HARMLESS)
def test_what_a_gpu_allows_is_no_crash(work, program):
    assert work(attempt, program) == (X, True)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], scope="module")
@pytest.mark.parametrize(("program", "is_legal"), WMMA.items())
def test_the_whole_of_a_wmma_matrix_is_checked(work, program, is_legal):
    result, can_go_on = work(attempt, program)
    assert can_go_on and (result == X if is_legal else isinstance(result, KernelCrash))


POINTER_TABLE = """
import torch, mutkern
def kernel(x):
    y, elsewhere = torch.empty_like(x), x.cuda()
    table = torch.tensor([elsewhere.data_ptr()] * 32).view(torch.float32)
    mutkern.launch("k.cu", "k", 1, len(x), table, y)
    return y
"""


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], scope="module")
def test_a_kernel_may_follow_a_table_of_pointers(work):
    assert work(attempt, cuda("y[t] = ((float**)x)[t % 32][t];").edited("k.py", POINTER_TABLE)) == (X, True)


def test_a_loop_is_stopped_at_its_limit(work):
    assert type(work(attempt, cuda("while (s[t] == 0) {}"))[0]) is StepLimitReached


def same_bits(target, folder):
    loaded, results = load_problem(folder), []
    inputs = candidates.ragged(loaded.problem).build(loaded.problem)
    for original in loaded.originals:
        if target.device == "cpu":
            runners = (
                Runner(original, InstrumentedSimulator(target.arch)),
                Runner(original, open_device(target)),
            )
        else:
            runners = (Runner(replace(original, may_race=r), open_device(target)) for r in (False, True))
        checked, plain = (as_tuple(runner(inputs, RunOptions())[0]) for runner in runners)
        results.append(all(map(torch.equal, checked, plain)))
    return results


@pytest.mark.parametrize("name", ["core/matmul_fp16", "core/flash_attention", "core/histogram", "kda"])
def test_checking_addresses_changes_no_result(work, name):
    assert work(same_bits, ROOT / "corpora" / name) == [True, True]


def test_only_faults_of_synchronisation_also_run_unchecked():
    mutants = Catalogue.load(SOFTMAX, ()).mutants
    assert {(m.family, m.benign) for m in mutants if m.program.may_race} == {("sync", False)}


def errors_of_ptxas(_, path):
    kernels, errors = [], []
    warm_up_triton(90)
    recorder = SimpleNamespace(
        arch=90, capability=90, shared_limit=2**17, load=lambda k: kernels.append(k) or (lambda *_: 0)
    )
    for program in (*CRASHING, *HARMLESS, *WMMA):
        Runner(program, recorder)([torch.tensor(X)], RunOptions())
    for kernel in kernels:
        module = replace(syntax.parse(kernel.ptx), version=(8, 4))
        path.write_text(instrument.instrument(module, True).text)
        words = [
            knobs.nvidia.ptxas.path,
            "-arch",
            module.target.partition(",")[0],
            path,
            "-o",
            f"{path}.cubin",
        ]
        done = subprocess.run(words, capture_output=True, text=True)
        errors.append(done.stderr if done.returncode else "")
    return errors


@pytest.mark.parametrize(
    ("target", "directives", "is_filled"),
    [
        ("sm_80", "", True),
        ("sm_90a", ".maxntid 128, 1, 1", True),
        ("sm_90", ".explicitcluster\n.reqnctapercluster 2, 1, 1", True),
        ("sm_120", ".explicitcluster\n.reqnctapercluster 2, 1, 1", False),
        ("sm_100a", "", False),
        ("sm_120", "", True),
    ],
)
def test_shared_memory_is_filled_only_where_the_block_owns_all_of_it(tmp_path, target, directives, is_filled):
    ptx = f".version 8.7\n.target {target}\n.address_size 64\n.visible .entry k()\n{directives}\n{{\nret;\n}}"
    text = instrument.instrument(syntax.parse(ptx), True).text
    assert ("st.volatile.shared" in text) == is_filled
    (path := tmp_path / "kernel.ptx").write_text(text)
    subprocess.run([knobs.nvidia.ptxas.path, "-arch", target, path, "-o", f"{path}.cubin"], check=True)


def test_nvidias_assembler_accepts_the_instruments(work, tmp_path):
    assert work(errors_of_ptxas, tmp_path / "kernel.ptx") == [""] * len((*CRASHING, *HARMLESS, *WMMA))


@pytest.mark.parametrize(
    ("ends_at", "stalls", "is_deadlock"),
    [(3, [], False), (8, [], True), (32, [30], False), (18, [5.5, 5.5, 5.5], False), (40, [30], True)],
)
def test_a_stalled_gpu_is_no_deadlock(monkeypatch, ends_at, stalls, is_deadlock):
    clock, stalls = SimpleNamespace(now=0.0), iter(stalls)

    def poll(seconds, stream):
        clock.now += seconds
        return clock.now >= ends_at

    def run_probe():
        clock.now += next(stalls, 0.01)

    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(watchdog, "_poll", poll)
    monkeypatch.setattr(
        watchdog, "_ProbeContext", lambda: SimpleNamespace(run_probe=run_probe, destroy=lambda: 0)
    )
    assert watchdog.ends_within(7.0) != is_deadlock


@pytest.mark.gpu
def test_a_slow_kernel_is_waited_for():
    slow = cuda("for (int i = 0; i < 3000; ++i) __nanosleep(1000000); y[t] = x[t];")
    target = choose("cuda")
    with contextlib.closing(LocalPool(1, functools.partial(warm_up, target), any_broken)) as pool:
        results = pool.map("", small_kernels.run, [(target, p, RunOptions(), COPY) for p in (slow, COPY)])
    assert [output for output, _ in results] == [X, X]


LOSES_THE_GPU = """
    import os, torch
    from unittest import mock
    from mutkern.device import NoGpu, Target, open_device

    def check(kernel):
        x = torch.randn(3, 200)
        ok = torch.allclose(kernel(x), x.softmax(-1))
        if not ok and os.environ.get("LOST"):
            gone = NoGpu("the driver reports CUDA_ERROR_NO_DEVICE")
            with mock.patch("mutkern.device.gpu.machine.identify", side_effect=gone):
                open_device(Target("cuda", 90, ""))
        return ok
"""


def test_an_audit_stops_when_the_gpu_has_gone_and_can_be_resumed(cli, write, tmp_path):
    words = ["audit", write("checker.py", LOSES_THE_GPU), "--corpus", SOFTMAX, "--rule", "capped-tile"]
    words += ["--device", "cpu", "--out", tmp_path / "out", "--resume"]
    stopped = cli(*words, LOST="1")
    assert stopped.exit_code == 4
    assert "the GPU has stopped answering" in stopped.stderr and "--resume" in stopped.stderr
    assert cli(*words).exit_code == 0
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert [mutant["status"] for mutant in report["mutants"]] == ["detected"]
