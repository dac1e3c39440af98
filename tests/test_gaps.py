"""Code that macros hide from the parser is mutated, and code that gets no mutant is named."""

import pytest
from conftest import edit

import mutkern
from mutkern.mutate import cuda_parts

BODY = "{ return i < n ? x[i] : 0.0f; }"
LAUNCH = "\n__global__ void k(float* x) { x[0] = f(x, 1, 2); }\nvoid host(float* x) { k<<<1, 1>>>(x); }\n"


@pytest.mark.parametrize(
    "head",
    [
        "#define HELPER __device__ __forceinline__\nHELPER float f(float* x, int i, int n)",
        "#define helper __device__\nstatic helper float f(float* x, int i, int n)",
        "CUTLASS_DEVICE\nfloat\nf(float* MY_RESTRICT x, int i, int n)",
        "template <class T> CUTE_DEVICE static T f(T* x, int i, int n)",
        "__device__ ATTRIBUTES(8, 2) float f(float* x, int i, int n)",
        "__device__ float ATTRIBUTES(8) f(float* x, int i, int n)",
    ],
)
def test_a_function_with_a_macro_in_its_signature_is_device_code(write, head):
    path = write("ops.cu", text := f"{head} {BODY}{LAUNCH}")
    (mutant,) = mutkern.list_mutants(mutate=path, rule="drop-guard")
    assert mutant["diff"].endswith("{ return x[i]; }\n")
    assert BODY in cuda_parts.device_part(text) and BODY not in cuda_parts.host_part(text)
    assert "f" in cuda_parts.functions_used(text, "k")


def test_list_names_the_code_without_mutants(write, command):
    source = """
        #define SQUARE(x) ((x) * (x))
        __device__ void pause() { asm volatile("nanosleep.u32 8;"); }
        __global__ void k(float* y, int i, int n) {
          if (i < n) y[i] = 0;
          y[0] = @@;
        }
        int host(int i, int n) { return i < n @@; }
    """
    write("ops.cu", source)
    write(
        "ops.py",
        "def name():\n    return 'k'\ndef grid(n):\n    return (n + 8 - 1) // 8\ndef test_k(): ...\n",
    )
    result = command("list", "--mutate", "ops.cu", "--mutate", "ops.py", "--rule", "drop-guard")
    assert "ops.cu:4" in result.stdout
    assert result.stderr.splitlines() == [
        "Regions that could not be parsed, and may lack mutants (1): ops.cu:5 (k).",
        "Functions in which no rule applies (2): ops.cu:2 (pause), ops.py:1-2 (name).",
        "Macros, whose bodies are not mutated (1): ops.cu:1 (SQUARE).",
        "C++ functions of the host, which are not mutated (1): ops.cu:7 (host).",
    ]


def test_a_report_names_the_code_without_mutants(softmax, tmp_path):
    edit(softmax / "block.cu", "// One", "__device__ void unused() {}\n// One")
    report = mutkern.run_audit(softmax / "checker.py", softmax, rule="wide-exp", device="cpu", explain=False)
    gap = {"file": "block.cu", "line": 1, "last_line": 1, "name": "unused", "reason": "no-rule"}
    assert report["gaps"] == [gap]
    mutkern.write_report(report, tmp_path, ["markdown", "html"])
    assert all("no rule applies" in (tmp_path / f).read_text() for f in ("report.md", "report.html"))


def test_a_kernel_that_was_kept_compiled_is_given_no_option(write):
    source = """
        TABLE = {"a": print}
        def launch(x, grid, key):
            CACHE[key][grid](x, 64)
            CACHE[key] = add[grid](x, BLOCK=64)
            compiled = add.warmup(x, 64, grid=grid)
            compiled[grid](x, 64)
            TABLE[key](x, end="")
            add[grid](x, 64)
    """
    controls = mutkern.list_mutants(mutate=write("ops.py", source), rule="unfused-product")
    assert [control["line"] for control in controls] == [4, 8]
