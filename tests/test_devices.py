"""What a kernel sees, and what happens when it misbehaves. Both devices must behave alike."""

import contextlib
import functools
import math
import re
from dataclasses import replace

import numpy as np
import pytest
import small_kernels
from small_kernels import cuda, triton

from mutkern.device import any_broken, choose
from mutkern.device.base import KernelCrash, KernelHang, RunOptions, StepLimitReached
from mutkern.witness.context import warm_up
from mutkern.workers.local import LocalPool

X = [float(i) for i in range(1, 65)]
COPY = cuda("y[t] = x[t];")
ORDINARY, SANITIZED = RunOptions(), RunOptions(sanitize=True)


@pytest.fixture(scope="module")
def run(device):
    target = choose(device)
    with contextlib.closing(LocalPool(1, functools.partial(warm_up, target), any_broken)) as pool:
        yield lambda program, run_options=ORDINARY, original=COPY: pool.map(
            "", small_kernels.run, [(target, program, run_options, original)]
        )[0]


@pytest.mark.parametrize(
    ("program", "failure"),
    [
        (cuda("y[t + 100000000] = 1;"), KernelCrash),
        (cuda("y[t] = x[t - 100000000];"), KernelCrash),
        (cuda("*(float*)(t * 4ull) = 1;"), KernelCrash),
        (cuda("y[t] = s[t + 2000];"), KernelCrash),
        (cuda("y[t] = *(float*)((char*)x + int(x[0]));"), KernelCrash),
        (cuda("y[t] = *(float*)((char*)x + 4 * t + (t == 40));"), KernelCrash),
        (cuda("__trap();"), KernelCrash),
        (cuda("assert(x[t] < 0);"), KernelCrash),
        (cuda("atomicAdd(y + 100000000, 1);"), KernelCrash),
        (cuda("while (s[t] == 0) {}"), StepLimitReached),
        (cuda("for (int i = 0; s[0] == 0; ++i) { __syncthreads(); y[t] = i; }"), StepLimitReached),
        (cuda("if (t & 16) __syncthreads(); else y[t] = __shfl_xor_sync(~0u, x[t], 1);"), KernelHang),
        (triton("tl.store(y + t + 100000000, 1.0)"), KernelCrash),
        (triton("while tl.load(x, volatile=True) > 0:\n        tl.store(y + t, 1.0)"), StepLimitReached),
    ],
)
def test_a_kernel_that_crashes_or_hangs_costs_only_itself(run, program, failure):
    assert type(run(program)) is failure
    assert run(COPY)[0] == X


def test_a_long_loop_is_no_hang_if_the_original_takes_as_long(run):
    slow = cuda("for (int i = 0; i < 3000000; ++i) s[t] = i; y[t] = s[t];")
    assert type(run(slow)) is StepLimitReached
    assert run(slow, original=slow)[0] == [2999999.0] * 64


@pytest.mark.parametrize(
    "program", [cuda("y[t + 1] = x[t + 1];"), triton("tl.store(y + t + 1, tl.load(x + t + 1))")]
)
def test_a_small_overrun_is_silent_for_a_checker(run, program):
    output, trace = run(program)
    assert output == [0.0, *X[1:]]
    assert not trace.stray_write


def test_the_search_sees_stray_writes_stray_reads_and_unwritten_outputs(run):
    assert not run(COPY, SANITIZED)[1].stray_write
    assert run(cuda("y[t] = x[t]; y[64] = 0;"), SANITIZED)[1].stray_write
    assert run(cuda("y[t] = x[t]; x[-1000] = 0;"), SANITIZED)[1].stray_write
    assert math.isnan(run(cuda("y[t] = 0 * x[t + 1];"), SANITIZED)[0][63])
    assert math.isnan(run(cuda("if (t) y[t] = x[t];"), SANITIZED)[0][0])


@pytest.mark.parametrize("body", ["", "y[t] = s[t];", "y[t] = x[t + 64];", "y[t] = s[t - 64];"])
def test_fresh_memory_never_holds_an_earlier_kernels_data(run, body):
    run(cuda("y[t] = s[t] = s[t - 64] = x[t + 64] = x[t];"))
    assert run(cuda(body))[0] == [0.0] * 64


def test_some_schedule_exposes_a_missing_barrier_and_none_breaks_a_correct_kernel(run):
    def outputs(barrier):
        program = cuda(f"s[t] = x[t]; {barrier} y[t] = s[63 - t];")
        return [
            run(program, RunOptions(True, schedule))[0] for schedule in ("forward", "reverse", "shuffled")
        ]

    assert outputs("__syncthreads();") == [X[::-1]] * 3
    forward, reverse, _ = outputs("")
    assert math.isnan(forward[0]) and forward[32:] == X[31::-1]
    assert math.isnan(reverse[63]) and reverse[:32] == X[:31:-1]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (  # lanes leave a loop at different times, then meet at a shuffle
            "float a = 0; for (int i = 0; i < t % 7; ++i) a += x[i]; y[t] = __shfl_xor_sync(~0u, a, 1);",
            [sum(X[: (t ^ 1) % 7]) for t in range(64)],
        ),
        (  # threads that have returned do not hold up a barrier
            "y[t] = 0; if (t >= 40) return; s[t] = x[t]; __syncthreads(); y[t] = s[39 - t];",
            X[39::-1] + [0.0] * 24,
        ),
        (  # half a warp shuffles among itself
            "y[t] = 0; if (t % 32 < 16) y[t] = __shfl_xor_sync(0xffff, x[t], 8);",
            [X[t ^ 8] if t % 32 < 16 else 0.0 for t in range(64)],
        ),
        (  # the halves of a warp meet at different __syncwarp()s
            "if (t & 16) { s[t] = x[t]; __syncwarp(); y[t] = -s[t ^ 16]; }"
            "else { s[t] = 2 * x[t]; __syncwarp(); x[t] = y[t] = s[t ^ 16]; }",
            [-2 * X[t ^ 16] if t & 16 else X[t ^ 16] for t in range(64)],
        ),
        (  # and at different shuffles
            "if (t & 16) { s[t] = 1; y[t] = -__shfl_xor_sync(~0u, x[t], 16); }"
            "else { x[t] = y[t] = __shfl_xor_sync(~0u, 2 * x[t], 16); s[t] = 2; }",
            [-2 * X[t ^ 16] if t & 16 else X[t ^ 16] for t in range(64)],
        ),
        (  # an array that each thread indexes at run time lives in local memory
            "float a[40]; for (int i = 0; i < 40; ++i) a[i] = t * 100 + i; y[t] = a[int(x[t]) % 40];",
            [t * 100.0 + (t + 1) % 40 for t in range(64)],
        ),
        (  # one load whose lanes point into different kinds of memory
            "s[t] = -x[t]; volatile float* p = x[t] > 10 ? x : s; y[t] = p[t];",
            [x if x > 10 else -x for x in X],
        ),
        (  # atomics of two warps on a few addresses
            "s[t] = 0; __syncthreads(); atomicAdd((float*)&s[t % 3], x[t]); __syncthreads(); y[t] = s[t];",
            [sum(X[t::3]) if t < 3 else 0.0 for t in range(64)],
        ),
        (  # a function that is called twice, loops, returns early and has an array of its own
            "struct F { static __noinline__ __device__ float2 f(int n, float* x) { if (n < 2) return {0, 1};"
            "float a[8]; for (int i = 0; i < 8; ++i) a[i] = x[i] * n; return {a[n % 8], 2}; } };"
            'y[t] = F::f(t, x).x + F::f(t / 2, x).y; if (t == 99) printf("%d", t);',
            [(t >= 2) * X[t % 8] * t + 1 + (t >= 4) for t in range(64)],
        ),
        (
            "if (t < 16) ((float4*)y)[t] = ((float4*)x)[15 - t];",
            [X[60 - t // 4 * 4 + t % 4] for t in range(64)],
        ),
    ],
)
def test_control_flow_and_memory(run, body, expected):
    assert run(cuda(body))[0] == expected


@pytest.mark.parametrize(
    ("type", "width"), [("char", 1), ("short", 2), ("int", 4), ("double", 8), ("int2", 8), ("int4", 16)]
)
@pytest.mark.parametrize(("source", "target"), [("t - 3", "15 - t"), ("t * 5 % 16", "t - 2"), ("7", "t")])
def test_some_lanes_copy_elements_of_any_width_in_any_pattern(run, type, width, source, target):
    # The idle lanes point outside the tensors, and must be left out.
    copy = f"if (t >= 3 && t < 16 && t != 9) (({type}*)y)[{target}] = (({type}*)x)[{source}];"
    old = np.array(X, np.float32).view(f"V{width}")
    new = np.zeros_like(old)
    for t in set(range(3, 16)) - {9}:
        new[eval(target, {"t": t})] = old[eval(source, {"t": t})]
    output, trace = run(cuda(f"y[t] = 0; __syncthreads(); {copy}"), SANITIZED)
    assert output == new.view(np.float32).tolist() and not (trace.stray_write or trace.stray_access)


def test_an_asynchronous_copy_may_land_as_late_as_its_wait(run):
    copy = 'asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.commit_group;"'
    copy += ' :: "r"((unsigned)__cvta_generic_to_shared((void*)&s[t])), "l"(x + t) : "memory");'

    def output(pending):
        wait = f'asm volatile("cp.async.wait_group {pending};" ::: "memory");'
        return run(cuda(f"{copy} {wait} y[t] = s[t];"), RunOptions(True, "reverse"))[0]

    assert output(0) == X
    assert all(map(math.isnan, output(1)))


def test_the_split_exponential_flushes_to_nan(run):
    """Triton's own interpreter gives 0.5 here."""
    body = "a = tl.load(x + t) - {}; tl.store(y + t, tl.exp2(a - 1) * (1.0 / tl.exp2(a)))"
    assert math.isnan(run(triton(body.format(128)))[0][0])
    assert run(triton(body.format(55)))[0][0] == 0.5


@pytest.mark.parametrize(
    "program",
    [cuda("y[t] = x[t] + 1;"), triton("tl.store(y + t, tl.load(x + t) + 1)")],
    ids=["cuda", "triton"],
)
def test_a_kernel_may_have_the_name_of_an_instruction(run, program):
    def named_add(text):
        return re.sub(r'\bk(?=[(\["])', "add", text).replace("__global__", 'extern "C" __global__')

    renamed = replace(program, sources=tuple((file, named_add(text)) for file, text in program.sources))
    assert "add(" in renamed.sources[-1][1]
    assert run(renamed)[0] == [x + 1 for x in X]
