"""KernelBench and FlashInfer-Bench files as a corpus, a command as the checker, and comparisons."""

import importlib.util
import json
import os
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace
from unittest import mock

import pins
import pytest
import solutions
import torch
from conftest import ROOT, edit, snapshot, statuses
from safetensors.torch import save_file

import mutkern
from mutkern import Command, Imported
from mutkern.command import command_line, execute
from mutkern.compile import nvrtc, prelude
from mutkern.imported import flashinfer_runtime
from mutkern.imported.kernelbench_runtime import Reference
from mutkern.mutate.cuda_parts import device_part, host_part
from mutkern.mutate.embedded import embedded_cuda
from mutkern.mutate.python import PythonSource

KERNELBENCH, FLASHINFER = ROOT / "examples" / "kernelbench", ROOT / "examples" / "flashinfer"
PYTHON = shlex.quote(sys.executable)
HARNESS = f"{PYTHON} {shlex.quote(str(ROOT / 'examples' / 'command' / 'eval.py'))} {{problem}} {{solution}}"


def gated(language="triton", **options):
    solutions = [KERNELBENCH / f"gated_{language}.py"]
    return Imported(KERNELBENCH, solutions=solutions, **{"max_elements": 2**12, **options})


def test_kernelbench_files_are_scaled_down_and_the_assumptions_stated(device):
    before = snapshot(KERNELBENCH)
    report = mutkern.run_audit("kernelbench", gated(), rule=["drop-activation", "drop-modulo"], device=device)
    # The evaluator's inputs are never negative.
    assert statuses(report) == {(10, "drop-modulo"): "detected", (11, "drop-activation"): "missed"}
    assert {m["file"] for m in report["mutants"]} == {"gated_triton.py"} and snapshot(KERNELBENCH) == before
    assert "batch_size 4096 -> 16, features 16384 -> 64" in report["assumptions"][0]
    assert "x from -3 to 3" in report["assumptions"][1]


def test_the_user_sets_the_legal_range_and_sizes():
    corpus = gated(ranges={"*": (0, 1)}, sizes={"batch_size": (1, 40), "features": 24})
    report = mutkern.run_audit(
        "strict", corpus, rule=["drop-activation", "floor-tiles"], device="cpu", explain=False
    )
    assert statuses(report) == {(11, "drop-activation"): "undecided", (22, "floor-tiles"): "detected"}
    assert report["coverage"][0]["dims"]["batch_size"]["legal"] == "1 to 40"


@pytest.mark.parametrize(
    ("corpus", "message"),
    [
        (gated(sizes={"rows": 4}), "no size rows; there are: batch_size, features"),
        (gated(ranges={"y": (0, 1)}), "no input y; there are: x"),
        (gated(sizes={"features": (8, 16)}), "features is an argument of the model"),
        (KERNELBENCH / "gated.py", "no KernelBench solution.*--solution"),
        (Imported(KERNELBENCH, solutions=[KERNELBENCH / "gated.py"]), "defines the class ModelNew"),
        (Imported("kda", sizes={"T": 4}), "declares its own"),
    ],
)
def test_a_bad_import_is_named(corpus, message):
    with pytest.raises(mutkern.MutkernError, match=message):
        mutkern.list_mutants(corpus)


@pytest.mark.slow
def test_an_extension_is_audited_in_the_simulator():
    report = mutkern.run_audit("kernelbench", gated("cuda"), sample=6, device="cpu")
    statuses = {entry["status"] for entry in report["mutants"]}
    assert "detected" in statuses and "error" not in statuses


@pytest.mark.parametrize(
    ("problem", "kernel"), [(1, "product_kernel"), (23, "softmax_kernel"), (36, "normalise_kernel<float>")]
)
def test_an_extension_comes_apart_into_device_code_and_host_code(problem, kernel):
    text = (
        ROOT / "tests" / "kernelbench_solutions" / f"level_1_problem_{problem}_sample_0_kernel.py"
    ).read_text()
    ((source,),) = [[string.code for string in embedded_cuda(PythonSource(text))]]
    unit = nvrtc.Unit("cuda.cu", prelude.standard_library(source) + device_part(source), kernel, 89)
    assert "st.global" in nvrtc.compile_unit(unit).ptx
    assert "<<<" in host_part(source) and "threadIdx" not in host_part(source)


def test_no_mutant_of_an_extension_changes_its_host_code():
    corpus, hosts = gated("cuda"), set()
    mutants = [m for m in mutkern.list_mutants(corpus, family="boundary") if m["language"] == "cuda"]
    for mutant in mutants:
        (string,) = embedded_cuda(PythonSource(mutkern.show_mutant(mutant["id"], corpus)["source"]))
        hosts.add(host_part(string.code))
    assert len(mutants) > 3 and len(hosts) == 1


def test_cuda_in_an_f_string_keeps_its_fields():
    text = 'N = 4\nS = f"""__global__ void k(float* x) {{ x[{N}] = {N * 2}; }}"""\n'
    (string,) = embedded_cuda(PythonSource(text))
    assert string.with_code(string.code) == text and "{ x[" in string.code and "{N" not in string.code


@pytest.mark.gpu
def test_an_extension_is_built_once_for_all_its_mutants():
    rules = ["drop-activation", "drop-modulo", "wide-exp"]
    report = mutkern.run_audit("kernelbench", gated("cuda"), rule=rules, device="cuda")
    assert statuses(report) == {(10, "drop-modulo"): "detected", (10, "drop-activation"): "missed"}
    assert [control["status"] for control in report["controls"]] == ["accepted"]


def test_a_flashinfer_data_set_is_a_corpus(device):
    report = mutkern.run_audit(
        "flashinfer_bench", FLASHINFER, rule=["sum-for-mean", "drop-epsilon"], device=device
    )
    assert statuses(report) == {(9, "sum-for-mean"): "detected", (9, "drop-epsilon"): "missed"}
    assert report["mutants"][0]["file"] == "solutions/rmsnorm_triton/main.py"
    assert "batch_size from 1 to 32" in report["assumptions"][0]


def test_stored_tensors_pin_a_problem_to_its_workload(tmp_path):
    data = shutil.copytree(FLASHINFER, tmp_path / "data")
    save_file({"w": torch.full((128,), 1.0).bfloat16()}, data / "ones.safetensors")
    stored = '"weight": {"type": "safetensors", "path": "ones.safetensors", "tensor_key": "w"}'
    workloads = data / "workloads" / "rmsnorm_h128.jsonl"
    workloads.write_text(
        workloads.read_text().splitlines()[1].replace('"weight": {"type": "random"}', stored)
    )
    report = mutkern.run_audit("strict", data, rule="drop-factor", device="cpu", explain=False)
    undecided = [m["diff"].splitlines()[-1].strip() for m in report["mutants"] if m["status"] == "undecided"]
    assert undecided == ["+    result = values * scale"] and "weight as stored" in report["assumptions"][0]


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("workloads/rmsnorm_h128.jsonl", '"batch-7"', "batch-7", r"rmsnorm_h128.jsonl:2: not a JSON object"),
        ("definitions/rmsnorm_h128.json", '"outputs"', '"results"', "'outputs' is missing"),
        ("solutions/rmsnorm_triton.json", '"path": "main.py"', '"path": "../main.py"', "outside its folder"),
        (
            "solutions/rmsnorm_triton.json",
            '"triton"',
            '"tilelang"',
            "rmsnorm_triton is left out, because it is written in tilelang",
        ),
    ],
)
def test_a_bad_data_set_is_named(tmp_path, file, old, new, message):
    edit(shutil.copytree(FLASHINFER, tmp_path / "data") / file, old, new)
    with pytest.raises(mutkern.MutkernError, match=message):
        mutkern.list_mutants(tmp_path / "data")


@pytest.mark.parametrize(
    ("checker", "package", "corpus", "rule"),
    [
        ("kernelbench_evaluator", "kernelbench", gated(), "drop-modulo"),
        ("flashinfer_evaluator", "flashinfer_bench", FLASHINFER, "sum-for-mean"),
    ],
)
def test_an_evaluator_that_is_not_installed_is_asked_for(checker, package, corpus, rule):
    if importlib.util.find_spec(package):
        pytest.skip(f"{package} is installed")
    with pytest.raises(mutkern.MutkernError, match=f"needs .* installed.*{package}"):
        mutkern.run_audit(checker, corpus, rule=rule, device="cpu")


def test_kernelbenchs_evaluator_is_given_a_solution_that_calls_the_variant(monkeypatch):
    def evaluate(problem, solution, seed, num_correct_trials, device):
        exec(solution, namespace := {})
        output = namespace["ModelNew"](32)(torch.ones(2, device=device), "no tensor")
        notes = {"max_difference": output.tolist(), "hardware": "left out"}
        return SimpleNamespace(correctness=(problem, seed, num_correct_trials), metadata=notes)

    monkeypatch.setitem(sys.modules, "kernelbench.eval", SimpleNamespace(eval_kernel_against_ref=evaluate))
    check = runpy.run_path(ROOT / "mutkern" / "imported" / "checkers" / "kernelbench_evaluator.py")["check"]
    origin = {"source": "the problem", "template": [], "varied": [], "runs_on": "cpu"}
    problem = SimpleNamespace(reference=Reference(origin))
    assert check(lambda x: 3 * x, problem) == (("the problem", 42, 5), "max_difference: [3.0, 3.0]")
    assert not hasattr(torch, "mutkern_variant")


class ReleasedConfig(dict):
    pass


class LaterConfig:
    @staticmethod
    def default(**settings):
        return SimpleNamespace(resolve_eval_config=lambda definition: settings | {"for": definition.name})


@pytest.mark.parametrize(("config", "resolved"), [(ReleasedConfig, {}), (LaterConfig, {"for": "norm"})])
def test_flashinfers_evaluator_gets_the_default_settings_of_its_version(monkeypatch, config, resolved):
    package = mock.MagicMock(BenchmarkConfig=config)
    for name in ("bench.config", "bench.evaluators", "compile", "data"):
        monkeypatch.setitem(sys.modules, f"flashinfer_bench.{name}", package)
    package.Definition.model_validate.return_value = SimpleNamespace(name="norm")
    check_correctness = package.resolve_evaluator.return_value.check_correctness
    check_correctness.return_value = (None, None)
    check = runpy.run_path(ROOT / "mutkern" / "imported" / "checkers" / "flashinfer_evaluator.py")["check"]
    origin = mock.Mock(flashinfer_runtime.Reference, definition={}, workloads=[{}], root=".")
    assert check(abs, SimpleNamespace(reference=origin)) == (True, "")
    assert check_correctness.call_args.args[4] == {"profile_baseline": False} | resolved


def test_the_real_flashinfer_evaluator_detects_a_fault(device):
    if not importlib.util.find_spec("flashinfer_bench"):
        pytest.skip("needs FlashInfer-Bench, installed as docs/benchmarks.md says")
    report = mutkern.run_audit("flashinfer_evaluator", FLASHINFER, rule="sum-for-mean", device=device)
    assert [mutant["status"] for mutant in report["mutants"]] == ["detected"]


def test_the_real_kernelbench_evaluator_detects_a_fault(device):
    if not importlib.util.find_spec("kernelbench"):
        pytest.skip("needs KernelBench, installed as docs/benchmarks.md says")
    report = mutkern.run_audit("kernelbench_evaluator", gated(), rule="drop-modulo", device=device)
    assert [mutant["status"] for mutant in report["mutants"]] == ["detected"]


def test_a_python_harness_gets_each_mutant_as_a_file_and_runs_it_on_the_device(device):
    rules = ["drop-activation", "drop-modulo", "all-zeros"]
    if device == "cpu":  # test_pins.py runs this same audit, and requires the pinned report
        report = pins.pinned("command")
    else:
        report = mutkern.run_audit(Command(HARNESS), gated(), rule=rules, device=device)
    found = {m["rule"]: m["status"] for m in report["mutants"]}
    assert found == {"drop-modulo": "detected", "drop-activation": "missed", "all-zeros": "skipped"}


def test_a_harness_can_check_a_library_in_place(example, write):
    before = snapshot(folder := example("library"))
    line = "import torch, norms\n"
    line += "print('PASS' if (norms.scale(torch.ones(999).cuda(), 2.0) == 2).all() else 'no')"
    command = Command(f"{PYTHON} -c {shlex.quote(line)}", accept="^PASS")
    report = mutkern.audit_library(command, "norms/ops.py", rule="floor-tiles", device="cpu")
    assert statuses(report) == {(65, "floor-tiles"): "detected"} and snapshot(folder) == before


@pytest.mark.parametrize(
    "template", ["cat {solution}", "cat --squeeze-blank -- '{solution}'", "sh -c 'cat {solution}'"]
)
def test_a_path_stays_data(template, tmp_path):
    path = tmp_path / "a b; touch 'x' $(touch y) {problem} \"`z`\".py"
    path.write_text("content")
    words = command_line(Command(template), {"solution": path, "problem": path.parent})
    assert subprocess.run(words, cwd=tmp_path, capture_output=True, text=True).stdout == "content"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("options", "code", "output", "verdict"),
    [
        ({}, 0, "fail", True),
        ({}, 112, "pass", False),
        ({"accept": "^check: pass$"}, 0, "check: fail\n", False),
        ({"accept": "^check: pass$"}, 1, "log\ncheck: pass\n", True),
        ({"reject": "mismatch"}, 0, "a mismatch", False),
        ({"reject": "mismatch"}, 1, "", False),
    ],
)
def test_a_command_is_judged_by_its_exit_code_or_its_output(options, code, output, verdict):
    program = Command(f"sh -c 'printf \"$0\"; exit {code}' {shlex.quote(output)}", **options)
    assert execute(program, {}, os.environ)[:2] == (code, verdict)


def test_a_commands_output_may_be_huge_and_its_children_may_outlive_it():
    flood = "echo mismatch; yes 'a line of a log' | head -c 400000000; echo; sleep 1000 & echo $!"
    tracemalloc.start()
    _, is_accepted, child = execute(
        Command(f"sh -c {shlex.quote(flood)}", reject="^mismatch$"), {}, os.environ
    )
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    os.kill(int(child), signal.SIGKILL)
    assert not is_accepted and peak < 2**27


@pytest.mark.parametrize(
    ("template", "code", "message"),
    [
        ("no-such-program {solution}", 2, "cannot run no-such-program"),
        ("true", 2, "where the solution's file goes"),
        ("true {solution}", 3, "never calls the kernel"),
    ],
)
def test_a_command_that_cannot_give_a_score_is_an_error(template, code, message, device):
    with pytest.raises(mutkern.MutkernError, match=message) as caught:
        mutkern.run_audit(Command(template), ROOT / "examples" / "softmax", sample=1, device=device)
    assert caught.value.exit_code == code


@pytest.mark.gpu
def test_a_command_whose_kernels_cannot_be_seen_must_repeat_its_rejection(write, tmp_path):
    # Without mutkern's PYTHONPATH, the harness runs its kernels by itself. The script fails once by chance.
    script = f"""
        if ! grep -q tl.maximum "$2" && mkdir {tmp_path}/failed; then exit 1; fi
        exec env -u PYTHONPATH {HARNESS.format(problem='"$1"', solution='"$2"')}
        """
    command = Command(f"sh {write('harness.sh', script)} {{problem}} {{solution}}")
    rules = ["drop-activation", "swapped-difference", "minus-for-plus"]
    report = mutkern.run_audit(command, gated(), rule=rules, device="cuda")
    found = {(mutant["rule"], mutant["status"]) for mutant in report["mutants"]}
    assert found == {("drop-activation", "missed"), ("minus-for-plus", "detected")}
    assert (tmp_path / "failed").exists()


def test_checkers_are_compared_on_one_denominator(command, softmax, write, tmp_path):
    write("never.py", "def check(kernel): return False")
    options = (
        "--corpus",
        softmax,
        "--rule",
        "half-exp",
        "--rule",
        "wide-exp",
        "--device",
        "cpu",
        "--no-explain",
    )
    result = command(
        "audit", "kernelbench-legacy", "strict", "bitwise", "never.py", *options, "--max-false-kills", 0
    )
    comparison = json.loads((tmp_path / "mutkern.out" / "comparison.json").read_text())
    loose, strict, bitwise = (checker["families"]["precision"] for checker in comparison["checkers"])
    assert loose["faults"] == strict["faults"] == strict["detected"] > loose["detected"] == 0
    assert (strict["false_kills"], bitwise["false_kills"] > 0) == (0, True)
    assert (
        json.loads((tmp_path / "mutkern.out" / "strict" / "report.json").read_text())["families"]["precision"]
        == strict
    )
    assert "never has no score" in result.stdout and "GATE FAILED: bitwise: false kills" in result.stdout
    assert result.returncode == 1 and result.stderr.count("Replaying witnesses") == 1


CUDA_KERNEL = """
#include <cuda_bf16.h>
using T = __nv_bfloat16;
__global__ void normalise(const T* x, const T* weight, T* y, float eps, int n) {
  float sum = 0.0f;
  for (int i = 0; i < n; ++i) sum += float(x[blockIdx.x * n + i]) * float(x[blockIdx.x * n + i]);
  int cell = blockIdx.x * n + threadIdx.x;
  y[cell] = T(float(x[cell]) * rsqrtf(sum / n + eps) * float(weight[threadIdx.x]));
}
void run(TENSOR x, TENSOR weight, double eps, TENSOR y) {
  normalise<<<x.size(0), 128>>>((T*)x.data_ptr(), (T*)weight.data_ptr(), (T*)y.data_ptr(), eps, 128);
}
"""
BINDINGS = {
    "torch": (
        "#include <torch/extension.h>",
        "torch::Tensor",
        'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }',
    ),
    "tvm-ffi": (
        "#include <tvm/ffi/container/tensor.h>\n#include <tvm/ffi/function.h>",
        "tvm::ffi::TensorView",
        "TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);",
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("binding", BINDINGS)
def test_a_flashinfer_solution_may_be_cuda(tmp_path, binding):
    if binding == "tvm-ffi":
        pytest.importorskip("tvm_ffi")
    path = shutil.copytree(FLASHINFER, tmp_path / "data") / "solutions" / "rmsnorm_triton.json"
    solution, (head, tensor, tail) = json.loads(path.read_text()), BINDINGS[binding]
    solution["spec"] |= {"language": "cuda", "binding": binding, "entry_point": "main.cu::run"}
    solution["sources"] = [
        {"path": "main.cu", "content": head + CUDA_KERNEL.replace("TENSOR", tensor) + tail}
    ]
    path.write_text(json.dumps(solution))
    report = mutkern.run_audit(
        "flashinfer_bench", tmp_path / "data", rule=["sum-for-mean", "drop-epsilon"], device="cuda"
    )
    assert {m["rule"]: m["status"] for m in report["mutants"]} == {
        "sum-for-mean": "detected",
        "drop-epsilon": "missed",
    }


def test_a_model_that_is_built_again_is_built_on_the_same_device():
    """Another device draws other weights, and a right solution would then be called wrong."""
    source = solutions.problem("return self.f(x)", solutions.CLOSURE)
    origin = {"source": source, "varied": [], "builds_on": "meta", "runs_on": "cpu", "keeps_state": False}
    with pytest.raises(NotImplementedError, match="Cannot copy out of meta tensor"):
        Reference(origin).model(torch.float32)
