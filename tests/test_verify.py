"""`mutkern verify` on KernelBench solutions."""

import json
import subprocess
import sys

import pytest
from conftest import ROOT
from solutions import CASES, HEAD, NORM, SOFTMAX, in_groups, problem, softmax, solution

import mutkern
from mutkern import Imported
from mutkern.imported.constants import with_constants
from mutkern.imported.kernelbench_shapes import shapes_of
from mutkern.imported.kernelbench_sizes import scaled_down
from mutkern.imported.solution_text import numbers_in, uses_tf32

EXAMPLES = ROOT / "examples" / "kernelbench"


@pytest.fixture(scope="module")
def batch(tmp_path_factory, device):
    """The results of one run over a folder, by name, and the folder of its output."""
    root = tmp_path_factory.mktemp("solutions")
    for name, (source, text, _) in CASES.items():
        (root / name).mkdir()
        (root / name / "problem.py").write_text(source)
        (root / name / f"{name}.py").write_text(text)
    data = mutkern.verify(
        root, reference=Imported(root, max_elements=2**12), out=root / "out", device=device, budget=12
    )
    assert data == json.loads((root / "out" / "verify.json").read_text()) and data["schema"] == 1
    return {result["candidate"].split("/")[-2]: result for result in data["results"]}, root


@pytest.mark.parametrize("name", CASES)
def test_each_solution_gets_its_verdict(batch, name):
    result = batch[0][name]
    assert (result["verdict"], result["kind"], result["symptom"]) == CASES[name][2], result["message"]
    assert (result["witness"] is not None) == (result["verdict"] == "wrong")
    assert result["inputs_tried"] > 0 or result["verdict"] == "unknown"


def test_results_say_why(batch, device):
    results, _ = batch
    assert results["ignores_weight"]["witness"]["parameters"] == "shifted"
    assert results["assumes_positive_weight"]["witness"]["parameters"] == "signed"
    assert "It has no parameter for norm.weight and norm.bias of Model." in results["lacks_weight"]["notes"]
    assert "other parameters" in results["precomputes"]["tried"]
    assert "weights were copied" in results["needs_a_copy"]["notes"][0]
    assert not any("copied" in note for note in results["stores_transposed"]["notes"])
    assert results["remembers"]["witness"]["earlier_calls"] == 1
    assert "width=8192" in results["fixes_its_width"]["tried"][1]
    assert "may not be meant for" in results["wrong_only_with_a_tail"]["notes"][0]
    assert "on other inputs" in results["wrong_only_with_a_tail_and_other_values"]["notes"][0]
    assert [results[name]["uses_kernel"] for name in ("triton", "discards", "same")] == [True, False, False]
    assert "lacks_a_package.py:4: ModuleNotFoundError" in results["lacks_a_package"]["detail"]
    assert "is_not_python.py:12: syntax error" in results["is_not_python"]["detail"]
    assert "random" in results["dropout"]["detail"]
    assert results["same"]["stated_size"] == (device == "cuda")
    if device == "cpu":
        (place,) = results["overruns"]["places"]
        assert (place["kind"], place["line"]) == ("stray-write", 18) and "num_programs" in place["text"]


@pytest.mark.parametrize(("name", "right"), [("ignores_weight", "same"), ("leaves_a_gap", "triton")])
def test_a_reproducer_needs_no_mutkern_and_accepts_a_right_solution(batch, name, right):
    results, root = batch
    start = "import runpy, sys; sys.modules['mutkern'] = None; del sys.argv[0]; "
    start += "runpy.run_path(sys.argv[0], run_name='__main__')"
    words = [sys.executable, "-c", start, root / "out" / results[name]["reproducer"]]
    wrong, mended = (
        subprocess.run([*words, *more], capture_output=True, text=True)
        for more in ([], [root / right / f"{right}.py"])
    )
    assert (wrong.returncode, mended.returncode) == (1, 0), wrong.stderr + mended.stderr
    assert "WRONG: in output 1" in wrong.stdout


def test_the_command_prints_the_witness_and_exits_by_the_worst_verdict(command, write, tmp_path):
    right = (EXAMPLES / "gated_triton.py").read_text()
    write("right.py", right), write("wrong.py", right.replace("tl.maximum(values, 0.0)", "values"))
    (tmp_path / "saved.py").write_bytes(b"\xef\xbb\xbf" + right.replace("\n", "\r\n").encode())
    write("pyproject.toml", "[tool.mutkern]\ncorpus = 'kda'\n")  # --reference comes before it
    (tmp_path / "binary.py").write_bytes(b"\xff\xfe\x00")

    def run(*files):
        return command(
            "verify", *files, "--reference", EXAMPLES / "gated.py", "--budget", 4, "--device", "cpu"
        )

    passed, unknown, wrong = run("right.py", "saved.py"), run("binary.py"), run("binary.py", "wrong.py")
    assert (passed.returncode, unknown.returncode, wrong.returncode) == (0, 4, 1)
    assert "saved.py: passed 5 inputs" in passed.stdout and "not UTF-8" in unknown.stdout
    assert "wrong.py: wrong on other legal inputs" in wrong.stdout and "expected" in wrong.stdout
    results = json.loads((tmp_path / "mutkern.out" / "verify.json").read_text())["results"]
    assert [(r["candidate"], r["verdict"]) for r in results] == [
        ("binary.py", "unknown"),
        ("wrong.py", "wrong"),
    ]
    missing = run("absent.py")
    assert missing.returncode == 2 and "absent.py: no such file" in missing.stderr
    assert not (tmp_path / "mutkern.out" / "verify.json").exists()


def verdicts(texts, reference, **options):
    results = mutkern.verify(texts, reference=reference, device="cpu", budget=4, **options)["results"]
    return [(result["verdict"], result["symptom"]) for result in results]


def test_a_kernel_can_be_required():
    texts = [softmax(), CASES["discards"][1], solution("return x.softmax(1)")]
    expected = [("passed", None), ("wrong", "unused-kernel"), ("wrong", "no-launch")]
    assert verdicts(texts, SOFTMAX, require_kernel=True) == expected


def test_the_user_says_how_weights_arrive_and_which_inputs_are_legal():
    assert verdicts(CASES["needs_a_copy"][1], Imported(NORM, weights="seed")) == [("wrong", "wrong-values")]
    assert verdicts(softmax(), Imported(SOFTMAX, ranges={"x": (-200, 200)})) == [("wrong", "non-finite")]
    with_tails = Imported(SOFTMAX.replace("return [width]", "return [0]"), sizes={"width": (1, 512)})
    assert verdicts(CASES["wrong_only_with_a_tail"][1], with_tails) == [("wrong", "wrong-values")]


@pytest.mark.parametrize(("row_tiles", "step"), [(8, 1), (8, 8)])
def test_without_a_gpu_a_solution_that_needs_several_tiles_is_not_blamed_for_the_reduction(row_tiles, step):
    (source, right), (_, wrong) = in_groups(row_tiles, step), in_groups(row_tiles, step, factor=3)
    found = verdicts([right, wrong], Imported(source, max_elements=2**9))
    assert found == [("passed", None), ("wrong", "wrong-values")]


def test_inputs_that_a_benchmark_does_not_mean_convict_nobody():
    one_pass = (
        "return (x - x.mean(1, True)) / (x.square().mean(1, True) - x.mean(1, True) ** 2 + 1e-5).sqrt()"
    )
    for model, text in (
        ("return F.layer_norm(x, x.shape[1:])", one_pass),
        ("return x / x.norm(dim=1, keepdim=True)", "return x / (x.norm(dim=1, keepdim=True) + 1e-8)"),
    ):
        (result,) = mutkern.verify(solution(text), reference=problem(model), device="cpu", budget=64)[
            "results"
        ]
        assert result["verdict"] == "passed" and result["inputs_tried"] > 40, result["message"]


@pytest.mark.gpu
def test_a_fault_that_exists_only_at_the_stated_size_is_found():
    text = softmax(
        forward="softmax[(min(len(x), 2**8),)](x, y := torch.zeros_like(x), x.shape[1], BLOCK=128); return y"
    )
    (result,) = mutkern.verify(text, reference=SOFTMAX, device="cuda", budget=4)["results"]
    assert (result["kind"], result["witness"]["sizes"]["batch_size"]) == ("own-inputs", 4096)


def test_a_reduced_network_keeps_its_images_and_its_tails():
    layers = "self.net = nn.Sequential(*(nn.Conv2d(8, 8, 3, 2, 1) for _ in range(5)))"
    source = problem(
        "return self.net(x)", layers, inputs="return [torch.rand(batch_size, 8, width, width - 1)]"
    )
    sizes = scaled_down(source, {}, 2**10)
    assert shapes_of(with_constants(source, sizes)).outputs == [(2, 8, 2, 2)] and sizes["width"] % 16 == 0
    assert scaled_down(SOFTMAX.replace("8192", "8195"), {}, 2**12)["width"] % 16 == 3


@pytest.mark.parametrize(
    ("code", "fixed", "tile", "rounds_down"),
    [
        ("BLOCK = 128\ngrid = (n + BLOCK - 1) // BLOCK", set(), 128, False),
        ("BLOCK = 128\ngrid = x.numel() // BLOCK", set(), 128, True),
        ("row = pid // BLOCK_N\nscale = 0.001  # 4096", {1000}, 1, False),
        ('S = """__global__ void k() {\\n#define TILE 32\\n int n = 300; // 77\\n}"""', {300}, 32, False),
    ],
)
def test_the_sizes_that_a_solution_fixes_are_told_from_its_tiles(code, fixed, tile, rounds_down):
    found = numbers_in(HEAD + code, set())
    assert (found.fixed, found.tile, found.rounds_down) == (fixed, tile, rounds_down)


def test_one_product_in_tf32_is_enough():
    exact = "tl.dot(a, b, input_precision='ieee') + tl.dot(a, b, allow_tf32=False)"
    assert not uses_tf32(exact) and uses_tf32(f"{exact} + tl.dot(a, b)")
