"""The rules for C++ launch code, which apply only where a project's own build compiles it."""

from pathlib import Path

import pytest

from mutkern.corpus.program import Program
from mutkern.mutate.gaps import find_gaps
from mutkern.mutate.mutants import mutate
from mutkern.mutate.rule import HOST_CODE, Context
from mutkern.mutate.rule_files import load_rules

SOURCE = """\
__global__ void scale(float* x, int rows, int cols) { x[blockIdx.x * cols + threadIdx.x] *= 2.0f; }

static void scale_cpu(float* x, int n) { for (int i = 0; i < (n + 3) / 4; ++i) x[i] *= 2.0f; }

static void start(float* x, dim3 blocks, size_t bytes, cudaStream_t stream) {
  scale<<<blocks, 64, bytes, stream>>>(x, 1, 1);
}

void forward(float* x, int rows, int cols, cudaStream_t stream) {
  const int unrelated = (rows + 7) / 8;
  BOOL_SWITCH(cols > unrelated, kWide, [&] {
    const int tiles = (cols + 63) / 64;
    dim3 grid{rows * cols, tiles};
    CHECK(cudaMemsetAsync(x, 0, cols * sizeof(float), stream));
    start(x, grid, cols * sizeof(float), stream);
  });
}

void extended(float* x, int rows, int cols, cudaStream_t stream) {
  dim3 grid(rows, cols);
  cudaLaunchConfig_t config = {};
  config.gridDim = grid;
  config.stream = stream;
  cudaLaunchKernelEx(&config, scale, x, rows, cols);
}

int main() {
  const int rows = (100 + 3) / 4, cols = 64;
  const int blocks = (rows * cols + 63) / 64;
  float* x;
  cudaMalloc(&x, rows * cols * sizeof(float));
  cudaMemset(x, 0, rows * cols * sizeof(float));
  scale<<<blocks, 64>>>(x, rows, cols);
  scale<<<rows, 32>>>(x, rows, cols);
  forward(x, rows, cols, 0);
}
"""


def mutants_of(text, *policy):
    program = Program(Path("project"), (("scale.cu", text),))
    return program, mutate("scale", program, Context(frozenset(policy), {}), load_rules())


@pytest.fixture(scope="module")
def built():
    return mutants_of(SOURCE, HOST_CODE)


def edits(mutants, function):
    return {m.diff.splitlines()[-1][1:].strip() for m in mutants if m.function == function}


def test_the_policy_only_adds_mutants_of_launch_code(built):
    assert [m for m in built[1] if m.language != "cpp"] == mutants_of(SOURCE)[1]
    assert {m.function for m in built[1] if m.language == "cpp"} == {"start", "forward", "extended", "main"}


def test_what_feeds_a_launch_is_followed_through_variables_helpers_and_dispatch_macros(built):
    assert edits(built[1], "forward") >= {
        "const int tiles = cols / 64;",
        "dim3 grid{tiles, rows * cols};",
        "start(x, grid, cols, stream);",
        "CHECK(cudaMemsetAsync(x, 0, cols * sizeof(float), 0));",
    }
    assert not any("unrelated =" in m.diff for m in built[1])
    assert edits(built[1], "extended") >= {
        "dim3 grid(cols, rows);",
        "config.stream = 0;",
        "cudaLaunchKernelEx(&config, scale, x, cols, rows);",
    }


@pytest.mark.parametrize("head", ["int main()", "TEST(Scale, Doubles)"])
def test_in_a_test_only_the_launch_configuration_changes(head):
    _, mutants = mutants_of(SOURCE.replace("int main()", head), HOST_CODE)
    assert edits([m for m in mutants if not m.benign and m.line > 26], mutants[-1].function) == {
        "const int blocks = rows * cols / 64;",
        "const int blocks = 1;",
        "scale<<<blocks - 1, 64>>>(x, rows, cols);",
        "scale<<<blocks, 64 / 2>>>(x, rows, cols);",
        "scale<<<rows - 1, 32>>>(x, rows, cols);",
        "scale<<<rows, 32 / 2>>>(x, rows, cols);",
    }


def test_a_reference_is_not_taken_for_device_code_in_a_file_without_chevrons():
    text = "\n".join(line for line in SOURCE.splitlines() if "<<<" not in line)
    assert not edits(mutants_of(text, HOST_CODE)[1], "scale_cpu")


def test_a_method_of_a_test_class_is_a_test():
    body = "void run(float* x, int n) { cudaMemset(x, 0, n); scale<<<1, 1>>>(x, n, 1); }"
    assert edits(mutants_of(f"struct Scale {{ {body} }};", HOST_CODE)[1], "run")
    assert all(m.benign for m in mutants_of(f"struct ScaleTest {{ {body} }};", HOST_CODE)[1])


def test_device_functions_with_auto_parameters_or_a_foreign_macro_are_reached():
    text = f"""
    LIB_INLINE float twice(float a) {{ return a + a * 1.5f; }}
    LIB_INLINE int tiles(int n) {{ return (n + 3) / 4; }}
    __device__ void put(auto& to, float a, float b) {{ to = twice(a) + a * b; }}
    void run(int n) {{ use(tiles(n)); }}
    {SOURCE}"""
    assert {m.function for m in mutants_of(text, HOST_CODE)[1] if m.line < 6} == {"twice", "put"}


def test_a_launcher_without_a_mutant_is_not_reported_as_host_code(built):
    program, mutants = built
    gaps = find_gaps([program], [m for m in mutants if m.function != "start"], host_code=True)
    assert {gap.name: gap.reason for gap in gaps} == {"scale_cpu": "host-code", "start": "no-rule"}
