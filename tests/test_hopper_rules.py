"""The rules for Hopper's barriers, copies and products, in the spellings of several libraries."""

from pathlib import Path

import pytest

from mutkern.corpus.program import Program
from mutkern.mutate.mutants import mutate
from mutkern.mutate.rule import HOST_CODE, Context
from mutkern.mutate.rule_files import load_rules

RULES = load_rules()


def mutants_of(name, text, rules=RULES, policy="float32"):
    return mutate(
        "hopper", Program(Path("project"), ((name, text),)), Context(frozenset([policy]), {}), rules
    )


def added(mutants):
    return {line[1:].strip() for m in mutants for line in m.diff.splitlines()[3:] if line[0] == "+"}


@pytest.mark.parametrize(
    ("rule", "code", "old", "new"),
    [
        ("wrong-phase", "full_barriers[s]->wait(phase);", "phase", "phase ^ 1"),
        ("wrong-phase", "wait(k_arrived[s], tic ^ 1);", " ^ 1", ""),
        ("wrong-phase", "while (!ptx::mbarrier_try_wait_parity(sem_acquire, b, p)) {}", "p))", "p ^ 1))"),
        ("wrong-phase", "block_until(p, b);", "(p", "(p ^ 1"),
        ("wrong-byte-count", "cuda::device::barrier_arrive_tx(b, 1, n);", ", n", ", n / 2"),
        ("wrong-byte-count", "full.arrive_and_expect_tx(n);", "(n", "(n / 2"),
        ("wrong-byte-count", 'asm("mbarrier.expect_tx.b64 [%1], %0;" :: "r"(n), "r"(b));', "(n", "(n / 2"),
        ("wrong-arrival-count", "init_semaphore(done, 4, 0);", "4", "4 + 1"),
        ("loose-async-wait", 'asm volatile("cp.async.bulk." "wait_group.read 0;\\n");', " 0", " 1"),
        ("loose-async-wait", "ptx::cp_async_bulk_wait_group(ptx::n32_t<0>());", "0", "1"),
        ("wrong-byte-count", "expect_bytes<512>(&full);", "512", "512 / 2"),
        ("loose-async-wait", "cute::warpgroup_wait<kDepth>();", "kDepth", "kDepth + 1"),
        ("drop-arrival", "a = 1; n == 0 ? empty[s]->arrive() : void();", "", ""),
        ("drop-async-fence", "a = 1; cutlass::arch::fence_view_async_shared();", "", ""),
    ],
)
def test_an_operation_is_found_in_each_spelling(rule, code, old, new):
    wrapper = """__device__ void block_until(int odd, int at) {
      asm("mbarrier.try_wait.parity.b64 done, [%0], %1;" :: "r"(at), "r"(odd));
    }"""
    text = f"{wrapper}\n__global__ void k() {{\n{code}\n}}\n"
    assert (code.replace(old, new) if old else "a = 1;") in added(
        mutants_of("k.cu", text, [r for r in RULES if r.name == rule])
    )


def test_a_wait_that_changes_something_is_not_repeated():
    waits = "bar.wait(bar.arrive()); wait(full, p++ & 1); wait(full, phase); pipe.producer_acquire(state);"
    waits += " publish(x);"
    helper = "__device__ void publish(int* x) { ++*x; if (*x) { tma_store_fence(*x = 0); } }"
    text = f"{helper}\n__global__ void k() {{ {waits}\nwait(last, p ^ 1);\n}}"
    assert added(m for m in mutants_of("k.cu", text) if m.rule == "repeated-wait") == {"wait(last, p ^ 1);"}


SPECIALISED = """\
__global__ void k(float* x, int n) {
  int role = threadIdx.x / 128;
  int steps = (n + 63) / 64;
  if (role == 0) {
    warpgroup_reg_dealloc<40>();
  } else {
    warpgroup_reg_alloc<232>();
    for (int i = 0; i < steps; ++i) {
      warpgroup_arrive();
    }
    x[threadIdx.x / 128] = 1.0f;
  }
}
void run(float* x, int n) { k<<<n, 384>>>(x, n); }
"""


def test_no_edit_changes_which_threads_reach_a_warpgroup_operation():
    mutants = mutants_of("k.cu", SPECIALISED, policy=HOST_CODE)
    assert {m.line for m in mutants if not m.benign} == {3, 8, 9, 11, 14}
    assert not any("384 / 2" in line for line in added(mutants))
    plain = mutants_of(
        "k.cu", SPECIALISED.replace("warpgroup_reg", "other").replace("warpgroup", "other"), policy=HOST_CODE
    )
    assert {2, 4, 5, 7} <= {m.line for m in plain}


def test_gluon_gets_the_edits_of_triton_in_its_own_names():
    text = """\
from triton.experimental import gluon
from triton.experimental.gluon import language as ttgl

@gluon.jit
def k(x, n, layout: ttgl.constexpr):
    i = ttgl.arange(0, 64, layout)
    a = ttgl.load(x + i, mask=i < n, other=0.0)
    ttgl.store(x + i, ttgl.exp(a * a), mask=i < n)
"""
    lines = added(mutants_of("k.py", text))
    assert "ttgl.store(x + i, ttgl.exp(a * a))" in lines
    assert any("ttgl.float16" in line for line in lines)
    assert not any("tl" in line or "debug_barrier" in line for line in lines)


@pytest.mark.parametrize(("call", "count"), [("y[row()] = 1;", 0), ("", 2)])
def test_blocks_are_not_reversed_in_only_a_part_of_a_kernel(call, count):
    text = "__device__ int row() { return blockIdx.x; }\n"
    text += f"__global__ void k(int* y) {{ y[blockIdx.x] = 0; {call} }}\n"
    assert len(mutants_of("k.cu", text, [r for r in RULES if r.name == "reversed-blocks"])) == count
