"""The source lines of stray accesses, races, crashes and hangs."""

import textwrap
from pathlib import Path

import pytest
import small_kernels
import torch

from mutkern.compile import nvrtc
from mutkern.corpus.program import Program
from mutkern.device import choose, open_device
from mutkern.device.base import RunOptions
from mutkern.device.locate import Defect, locate
from mutkern.device.runner import MIN_STEP_LIMIT, Runner
from mutkern.device.source_lines import find_line

LAUNCH = """
import torch, mutkern
def kernel(x):
    y = torch.zeros_like(x)
    mutkern.launch("k.cu", "k", {}, 64, x, y)
    return y
"""
HEAD = "__global__ void k(float* x, float* y) { int t = threadIdx.x; __shared__ float s[64], r[64];"
COPY = (
    'asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.commit_group;" '
    ':: "r"((unsigned)__cvta_generic_to_shared(s + t)), "l"(x + t) : "memory");'
)
WAIT = 'asm volatile("cp.async.wait_group 0;" ::: "memory");'
TICKET = "if (t == 0 && atomicAdd((int*)y + 9, 1) == 1) y[2] = y[1 - blockIdx.x];"


def cuda(*lines, blocks=1):
    """The first of `lines` is line 2."""
    return Program(Path(), (("k.py", LAUNCH.format(blocks)), ("k.cu", "\n".join((HEAD, *lines, "}")))))


def defects(program, schedule="ordinary"):
    options = RunOptions(sanitize=True, schedule=schedule, step_limit=MIN_STEP_LIMIT >> 8)
    return locate(program, lambda runner: runner([torch.arange(1.0, 65.0)], options))


@pytest.mark.parametrize(
    ("line", "kind", "detail"),
    [
        ("y[t] = x[t + 3];", "stray-read", "it reads 12 bytes past the end of argument 1"),
        ("y[t - 1] = 1;", "stray-write", "it writes 4 bytes before the start of argument 2"),
        ("y[1000063] = 1;", "stray-write", "it writes 4000000 bytes past the end of argument 2"),
        (
            "y[t] = s[t + 1] + r[t];",
            "stray-read",
            "it reads 4 bytes past the end of a shared array of 256 bytes",
        ),
        ("*(float*)(t * 4ull) = 1;", "stray-write", "it writes through a null pointer"),
        ("y[t] = *(float*)((char*)x + int(x[0]));", "crash", "it uses a misaligned address"),
        ("while (((volatile float*)x)[0] > 0) {}", "hang", "a loop around this line does not end"),
    ],
)
def test_a_bad_access_has_its_line(line, kind, detail):
    found = defects(cuda("s[t] = r[t] = x[t]; __syncthreads();", line))
    assert found == [Defect(kind, str(Path("k.cu").resolve()), 3, line, detail)]


@pytest.mark.parametrize("schedule", ["ordinary", "reverse"])
@pytest.mark.parametrize(
    ("program", "lines", "words"),
    [
        (cuda("s[t] = x[t];", "y[t] = s[t ^ 32];"), (3, 2), "reads shared memory that another warp writes"),
        (cuda("s[t] = x[t];", "y[t] = s[t ^ 1];"), (3, 2), "another lane"),
        (
            cuda(
                "s[t] = x[t]; __syncthreads();",
                "y[t] = s[63 - t];",
                "s[t] = 0; __syncthreads(); x[t] = s[1];",
            ),
            (3, 4),
            "warp",
        ),
        (cuda("y[0] = x[t];"), (2, 2), "writes global memory that another warp writes"),
        (cuda("if (t == 0) y[0] += 1;", blocks=6), (2, 2), "global memory that another block writes"),
        (cuda("if (t == 0) y[blockIdx.x] = 1;", TICKET, blocks=2), (3, 2), "another block"),
        (
            cuda("if (t == 0) s[0] = 0;", "atomicAdd((int*)s, 1); __syncthreads(); y[t] = s[0];"),
            {2, 3},
            "atomically",
        ),
        (cuda(COPY, "__syncthreads(); y[t] = s[t];", WAIT), (3, 2), "no wait for the copy"),
    ],
)
def test_a_race_has_both_lines(program, lines, words, schedule):
    (found,) = defects(program, schedule)
    assert found.kind == "race" and type(lines)((found.line, found.other_line)) == lines
    assert words in found.detail


@pytest.mark.parametrize("schedule", ["ordinary", "shuffled"])
@pytest.mark.parametrize(
    "program",
    [
        cuda("s[t] = x[t]; __syncthreads(); y[t] = s[t ^ 32];"),
        cuda("s[t] = x[t]; __syncwarp(); y[t] = s[t ^ 1];"),
        cuda("s[t] = x[t]; if (__syncthreads_or(t)) y[t] = s[t ^ 32];"),
        cuda("((char*)s)[t] = t; __syncthreads(); y[t] = s[t % 16];"),
        cuda("*(volatile float*)s = x[0]; y[t] = s[int(x[0]) - 1];", blocks=6),
        cuda("atomicAdd(y, x[t]);", blocks=6),
        cuda("if (t == 0) y[blockIdx.x] = 1; __threadfence();", TICKET, blocks=2),
        cuda(COPY, WAIT, "__syncthreads(); y[t] = s[t ^ 32];"),
    ],
)
def test_synchronised_accesses_and_equal_values_are_no_race(program, schedule):
    ended = []
    options = RunOptions(sanitize=True, schedule=schedule)
    assert locate(program, lambda runner: ended.append(runner([torch.arange(1.0, 65.0)], options))) == []
    assert ended


def test_triton_has_the_line_in_each_file_although_its_cache_ignores_files(tmp_path):
    body = "v = tl.load(x + t)\n    tl.store(y + t + 2, v + tl.sum(v))"
    text = small_kernels.triton(body).sources[0][1].replace("(x, y):", "(N: tl.constexpr, x, y):")
    for folder in (tmp_path / "a", tmp_path / "b c"):
        (found,) = defects(Program(folder, (("k.py", text.replace("](x, y)", "](1, x, y)")),)))
        line = "tl.store(y + t + 2, v + tl.sum(v))"
        assert found == Defect(
            "stray-write", str(folder / "k.py"), 7, line, "it writes 8 bytes past the end of argument 3"
        )


def test_tritons_repeated_loads_are_no_race_but_a_load_after_a_store_is():
    assert defects(small_kernels.triton("tl.store(x + t, 2 * tl.load(x + t))")) == []
    body = "tl.store(x + t, 0.5)\n    {}\n    tl.store(y + t, tl.load(x + (t + 32) % 64))"
    assert defects(small_kernels.triton(body.format("tl.debug_barrier()"))) == []
    (found,) = defects(small_kernels.triton(body.format("pass")))
    assert (found.kind, found.line, found.other_line) == ("race", 8, 6)


def test_cuda_in_a_python_string_has_the_line_of_the_python_file(tmp_path):
    text = '''
        import cupy, torch
        STEP = 2
        source = f"""
        __device__ float at(const float* x, int i) {{
            return x[i + {STEP}];
        }}
        extern "C" __global__ void k(const float* x, float* y) {{
            y[threadIdx.x] = at(x, threadIdx.x);
        }}"""
        def kernel(x):
            y = torch.empty_like(x)
            cupy.RawKernel(source, "k")((1,), (64,), (x.data_ptr(), y.data_ptr()))
            return y
    '''
    (found,) = defects(Program(tmp_path, (("k.py", textwrap.dedent(text)),), is_external=True))
    assert (found.file, found.line, found.text) == (str(tmp_path / "k.py"), 6, "return x[i + {STEP}];")


@pytest.mark.slow
def test_cuda_for_load_inline_has_the_lines_of_the_python_file(tmp_path):
    text = '''
        import torch
        from torch.utils.cpp_extension import load_inline
        source = """
        void report() {
            std::string("host code, which the kernel is compiled without");
        }
        template <typename T> __global__ void reverse(const T* x, T* y) {
            __shared__ T tile[64];
            tile[threadIdx.x] = x[threadIdx.x];
            y[threadIdx.x] = tile[63 - threadIdx.x];
        }
        void run(size_t x, size_t y) { reverse<<<1, 64>>>((const float*)x, (float*)y); }
        """
        binding = 'void run(size_t x, size_t y); PYBIND11_MODULE(reversing, m) { m.def("run", run); }'
        extension = load_inline("reversing", binding, source)
        def kernel(x):
            y = torch.empty_like(x)
            extension.run(x.data_ptr(), y.data_ptr())
            return y
    '''
    (found,) = defects(Program(tmp_path, (("k.py", textwrap.dedent(text)),), is_external=True))
    assert (found.kind, found.file, found.line, found.other_line) == ("race", str(tmp_path / "k.py"), 11, 10)


def test_a_line_is_found_although_strings_are_joined_in_another_order():
    first, second = "void a() {\n  y[i] = 0;\n}", "void b() {\n  f();\n  y[i] = 0;\n  g();\n}"
    files = {Path("k.py"): f'B = """\n{second}\n"""\nA = """\n{first}\n"""'}
    compiled = f"#include <cuda_runtime.h>\n#line 1\n{first}\n{second}"
    assert [find_line(compiled, number, files)[1] for number in (2, 6)] == [10, 4]


def test_code_that_the_simulator_cannot_run_has_no_defects():
    assert defects(cuda("y[t + 1] = *(float*)malloc(4);")) == []
    assert defects(cuda("y[t + 1] = 1;", blocks=2**22)) == []


def test_locating_leaves_ordinary_compiles_unchanged():
    program, seen = small_kernels.triton("tl.store(y + t + 1, 1.0)"), []
    runner = Runner(program, open_device(choose("cpu")))
    runner.launch_compiled = lambda kernel, *_: seen.append(kernel.ptx)
    unit = nvrtc.Unit("k.cu", cuda("y[t + 1] = 1;").sources[1][1], "k", 89)
    assert defects(program) and defects(cuda("y[t + 1] = 1;"))
    runner([torch.ones(64)], RunOptions())
    assert "lines" not in seen[0] + nvrtc.compile_unit(unit).ptx
