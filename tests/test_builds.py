"""Projects that nvcc builds, audited through the real command."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT, TOOLS, needs, snapshot

import mutkern

PROJECTS = ROOT / "tests" / "projects"
MAKE = ("--command", "./check", "--build", "make", "--mutate", "row_mean.cu", "--mutate", "reduce.cuh")
CMAKE = ("--command", "ctest --test-dir build", "--build", "cmake -B build && cmake --build build")


@pytest.fixture(autouse=True)
def nvcc(monkeypatch):
    path = os.pathsep.join((os.environ["PATH"], f"{TOOLS}/cuda/nvidia/cu13/bin", f"{TOOLS}/cmake/bin"))
    needs("nvcc", shutil.which("nvcc", path=path))
    monkeypatch.setenv("PATH", path)


@pytest.fixture
def project(tmp_path, monkeypatch):
    def project(source):
        monkeypatch.chdir(folder := shutil.copytree(source, tmp_path / "my project"))
        return folder

    return project


@pytest.fixture
def audit(cli, tmp_path):
    def audit(*arguments):
        result = cli("audit", "--out", tmp_path / "out", *arguments)
        assert result.exit_code == 0, result.output
        return json.loads((tmp_path / "out" / "report.json").read_text())

    return audit


@pytest.fixture
def exact_rules(write_rule):
    """Rules whose mutants are sure to be wrong, to crash and to hang.

    The wild offset is no multiple of 2^38 bytes, at which distance the copy of the next tensor lies.
    """
    for language, half, load, wild in (
        ("cuda", "0.5f", "x[i]", "x[i + (3LL << 34)]"),
        ("triton", "0.5", "x + i", "x + i + (3 << 34)"),
    ):
        examples = [
            json.dumps([f"y = {code}{';' * (language == 'cuda')}" for code in pair])
            for pair in ((f"z + {half}", f"z + 1{half}"), (load, wild))
        ]
        write_rule(
            f"arithmetic/exact-offset-{language}",
            f"$A + {half}",
            f"$A + 1{half}",
            examples[0],
            language=language,
        )
        write_rule(f"boundary/exact-address-{language}", load, wild, examples[1], language=language)
    endless = "for (int i = 0; i < n; i++) $S;", "for (int i = 0; clock() != -n; i = 0) $S;"
    return write_rule(
        "boundary/exact-loop", *endless, json.dumps([code.replace("$S", "y = i") for code in endless])
    )


def outcomes(report):
    """Each rule's outcomes, in the order of their lines."""
    found = {}
    for entry in entries(report):
        how = entry.get("how") if entry["status"] == "detected" else None
        found.setdefault(entry["rule"], []).append(how or entry.get("cause") or entry["status"])
    return found


def entries(report):
    return sorted(report["mutants"] + report["controls"], key=lambda entry: (entry["file"], entry["line"]))


def test_a_make_project_is_audited_in_a_copy(project, audit, device):
    folder = project(ROOT / "examples" / "make")
    (folder / "check").write_text("#!/bin/sh\n")  # an earlier build's, which make would trust
    before = snapshot(folder)
    report = audit(*MAKE, "--device", device)
    found = outcomes(report)
    assert snapshot(folder) == before
    assert found["gain-error"] == ["tolerance"]
    assert found["half-reduction"] == ["tolerance"]  # in the header, with a type that it does not include
    assert found["short-grid"] == ["rejected"] and found["floor-tiles"] == ["undecided"]  # launch code
    assert {entry["status"] for entry in report["controls"]} <= {"accepted", "equivalent", "duplicate"}
    assert "--build make" in report["provenance"]["command"] and report["settings"]["build"] == "make"
    assert str(folder.parent) not in json.dumps(report)


WITH_MACROS = {
    "macros.h": """
#define DI __device__ inline
#define BY_THREADS(i, n) for (int i = threadIdx.x; i < n; i += blockDim.x)
#define BY_BLOCKS(i, n) for (int i = blockIdx.x; i < n; i += gridDim.x)
""",
    "reduce.cuh": """
DI float warp_sum(float value) {
  for (int offset = 16; offset > 0; offset /= 2) value += __shfl_down_sync(0xffffffff, value, offset);
  return value;
}

__device__ float row_sum(const float* x, int row, int width) {
  float total = 0.0f;
  BY_THREADS(column, width) {
    total += x[row * width + column];
  }
  return warp_sum(total);
}
""",
    "row_mean.cu": """
#include "macros.h"
#include "reduce.cuh"

DI void store(float* means, int row, float mean) {
  if (threadIdx.x == 0) means[row] = mean;
}

__global__ void row_mean_kernel(const float* x, float* means, int rows, int width) {
  BY_BLOCKS(row, rows) {
    store(means, row, row_sum(x, row, width) / width);
  }
}

void row_mean(const float* x, float* means, int rows, int width) {
  row_mean_kernel<<<2, 32>>>(x, means, rows, width);
}
""",
}


def test_device_code_is_mutated_although_its_macros_are_in_another_header(project, audit):
    folder = project(ROOT / "examples" / "make")
    for name, text in WITH_MACROS.items():
        (folder / name).write_text(text)
    rules = ("overwrite-accumulator", "drop-offset", "gain-error")
    report = audit(*MAKE, *(f"--rule={rule}" for rule in rules), "--device", "cpu")
    assert {(entry["file"], entry["line"], entry["status"]) for entry in report["mutants"]} == {
        ("reduce.cuh", 3, "detected"),
        ("reduce.cuh", 10, "detected"),
        ("row_mean.cu", 6, "missed"),  # an error of 1% is within the check's tolerance
    }


def test_a_real_rebuild_gives_the_code_that_was_run(project, audit, tmp_path):
    from mutkern.nvcc.unit import Ptx

    project(ROOT / "examples" / "make")
    rules = [word for rule in ("gain-error", "short-bound", "half-reduction") for word in ("--rule", rule)]
    audit(*MAKE, *rules, "--device", "cpu")
    runs = [json.loads(line) for line in (tmp_path / "out" / "verdicts.jsonl").read_text().splitlines()]
    mutants = mutkern.list_mutants(mutate=["row_mean.cu", "reduce.cuh"], rule=rules[1::2])
    assert {mutant["file"] for mutant in mutants} == {"row_mean.cu", "reduce.cuh"}
    for mutant in mutants:
        folder = shutil.copytree(ROOT / "examples" / "make", tmp_path / mutant["id"])
        (folder / mutant["file"]).write_text(
            mutkern.show_mutant(mutant["id"], mutate=mutant["file"])["source"]
        )
        subprocess.run(
            ["nvcc", "-O2", "-arch=sm_80", "-include=cuda_fp16.h", "-ptx", "row_mean.cu"],
            cwd=folder,
            check=True,
        )
        ptx = Ptx((folder / "row_mean.ptx").read_text(), ())
        (launched,) = (name for name in ptx.entries if "Li4E" in name)
        assert any(
            mutant["id"] in (text := json.dumps(run)) and ptx.kernel(launched).code in text for run in runs
        )


def test_a_cmake_library_is_audited_through_ctest(project, audit, device):
    needs("cmake", shutil.which("cmake"))
    folder = project(ROOT / "examples" / "cmake")
    (folder / "build").mkdir()
    (folder / "build" / "CMakeCache.txt").write_text(f"CMAKE_HOME_DIRECTORY:INTERNAL={folder}\n")
    before = snapshot(folder)
    rules = (
        "wrong-padding",
        "drop-guard",
        "half-mask",
        "floor-tiles",
        "padded-shared-memory",
        "late-barrier",
    )
    found = outcomes(
        audit(*CMAKE, "--mutate", "src/filter.cu", "--device", device, *(f"--rule={r}" for r in rules))
    )
    assert snapshot(folder) == before
    assert found == {
        "wrong-padding": ["unchecked-output"],
        "drop-guard": ["memory"],
        "half-mask": ["memory", "memory"],
        "floor-tiles": ["rejected"],
        "padded-shared-memory": ["accepted"],
        "late-barrier": ["equivalent"],
    }


def test_each_way_of_launching_and_calling_gets_its_mutant(project, audit, exact_rules, device):
    project(PROJECTS / "features")
    build = "nvcc -t 2 -gencode arch=compute_80,code=sm_80 -gencode arch=compute_100,code=sm_100 features.cu"
    given = ("--command", "./a.out", "--build", build, "--mutate", "features.cu", "--device", device)
    report = audit(*given, "--rules", exact_rules, "--rule", "exact-*")
    # The template on two paths is wrong only on the one that a macro hides.
    assert outcomes(report) == {
        "exact-offset-cuda": [*["rejected"] * 9, "undecided", "undecided"],
        "exact-loop": ["hang"],
    }
    assert [kernel["name"] for kernel in report["unreached_kernels"]] == ["never_launched"]


def test_pytest_reaches_a_library_and_a_program_in_the_copy(project, audit, write, device):
    folder = project(ROOT / "examples" / "make")
    write(
        folder / "test_program.py", "import subprocess\ndef test_it(): subprocess.run('./check', check=True)"
    )
    write(
        folder / "test_library.py",
        """
        import ctypes
        def test_it():
            assert ctypes.CDLL("./libcheck.so").main() == 0
        """,
    )
    build = "make && nvcc -shared -Xcompiler -fPIC -arch=native check.cu row_mean.cu -o libcheck.so"
    for tests in ("test_program.py", folder / "test_library.py"):
        given = (tests, "--build", build, "--mutate", "row_mean.cu", "--device", device, "--variations", 0)
        found = outcomes(audit(*given, "--rule", "gain-error", "--rule", "short-grid"))
        assert found == {"gain-error": ["tolerance"], "short-grid": ["rejected"]}


@pytest.mark.parametrize("file", ["scale.cu", pytest.param("source.py", marks=pytest.mark.slow)])
def test_a_jit_may_copy_the_source_into_a_file_of_its_own(project, audit, file):
    folder = project(PROJECTS / "jit")
    source = "open('scale.cu').read()" if file == "scale.cu" else f"'''{(folder / 'scale.cu').read_text()}'''"
    (folder / "source.py").write_text(f"SOURCE = {source}\n")
    given = ("check_scale.py", "--build", "true", "--mutate", file, "--device", "cpu", "--variations", 0)
    found = outcomes(audit(*given, "--jobs", 1, "--rule", "gain-error", "--rule", "drop-term"))
    assert found == {"gain-error": ["tolerance"], "drop-term": ["rejected"]}


def test_a_command_may_build_and_is_ended_once_it_has_accepted(project, audit, write):
    folder = project(ROOT / "examples" / "make")
    text = (folder / "check.cu").read_text()
    benchmark = 'puts("all rows match"); while (true) row_mean(device_x, device_means, rows, width);'
    write(folder / "check.cu", text.replace('puts("all rows match");', benchmark))
    given = ("--command", "sh -c 'make && ./check'", "--accept", "all rows match", "--mutate", "row_mean.cu")
    found = outcomes(audit(*given, "--device", "cpu", "--rule", "gain-error", "--rule", "drop-offset"))
    assert found["gain-error"] == ["tolerance"] and set(found["drop-offset"]) == {"rejected"}
    assert not (folder / "check").exists()


@pytest.mark.slow  # each run imports torch
def test_a_python_launcher_may_give_its_process_to_the_program(project, audit):
    project(ROOT / "examples" / "make")
    launcher = f"{sys.executable} -c \"import os; os.execv('check', ['check'])\""
    given = ("--command", launcher, *MAKE[2:], "--device", "cpu", "--rule", "drop-store", "--no-explain")
    assert outcomes(audit(*given)) == {"drop-store": ["rejected"]}


@pytest.mark.parametrize(
    ("file", "old", "new", "code", "message"),
    [
        ("check.cu", "rand()", "random_value()", 2, "the build `make` failed with exit code 2:"),
        (
            "row_mean.cu",
            "  if (rows < 1024)",
            "  cudaGraphLaunch(0, 0); if (rows < 1024)",
            4,
            "lacks cudaGraphLaunch",
        ),
        ("row_mean.cu", '#include "row_mean.h"', "#include <torch/extension.h>", 4, "torch extension"),
        (
            "row_mean.cu",
            '#include "reduce.cuh"',
            "#define warp_sum(x) x",
            3,
            "nvcc never compiles reduce.cuh",
        ),
        (
            "check.cu",
            "row_mean(device_x, device_means, rows, width);",
            "return 0;",
            3,
            "no test launches a kernel with code from row_mean.cu",
        ),
    ],
)
def test_what_goes_wrong_is_named(project, cli, tmp_path, file, old, new, code, message):
    folder = project(ROOT / "examples" / "make")
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    if code == 4:  # it must be refused before the build
        (folder / "Makefile").write_text("")
    result = cli("audit", *MAKE, "--device", "cpu", "--out", tmp_path / "out")
    assert (result.exit_code, message in " ".join(result.stderr.split())) == (code, True), result.stderr
    assert code != 2 or 'check.cu(11): error: identifier "random_value" is undefined' in result.stderr


@pytest.mark.gpu
def test_a_program_may_capture_a_graph(project, audit, exact_rules):
    project(PROJECTS / "graphs")
    given = ("--command", "./a.out", "--build", "nvcc graph.cu", "--mutate", "graph.cu", "--device", "cuda")
    report = audit(*given, "--rules", exact_rules, "--rule", "exact-*")
    assert outcomes(report) == {
        "exact-offset-cuda": ["rejected"],
        "exact-address-cuda": ["crash"],
        "exact-loop": ["hang"],
    }
    assert "shift: illegal or misaligned address" in json.dumps(report)  # and not the hardware's error


@pytest.mark.gpu
@pytest.mark.parametrize("test", ["test_only_in_a_graph", "test_on_a_stream"])
def test_a_test_of_triton_may_use_graphs_and_streams(project, audit, exact_rules, test):
    project(PROJECTS / "graphs")
    given = (f"check_shifts.py::{test}", "--mutate", "shifts.py", "--device", "cuda", "--variations", 0)
    report = audit(*given, "--rules", exact_rules, "--rule", "exact-*")
    assert outcomes(report) == {"exact-offset-triton": ["rejected"], "exact-address-triton": ["crash"]}
    assert "illegal or misaligned address" in json.dumps(report)


@pytest.mark.gpu
def test_an_extension_that_builds_itself_is_followed_through_torch_ops(project, audit, exact_rules, tmp_path):
    folder = project(PROJECTS / "extension")
    before = snapshot(folder)
    given = ("check_shift.py", "--mutate", "shift.cu", "--device", "cuda", "--variations", 6)
    report = audit(*given, "--rules", exact_rules, "--rule", "exact-*", "--rule", "drop-guard")
    found = outcomes(report)
    assert snapshot(folder) == before
    assert (found["exact-offset-cuda"], found["exact-address-cuda"]) == (["rejected"], ["crash"])
    assert [entry["status"] for entry in report["mutants"] if entry["rule"] == "drop-guard"] == ["missed"]
    subprocess.run(["git", "apply", tmp_path / "out" / "tests.patch"], check=True)
