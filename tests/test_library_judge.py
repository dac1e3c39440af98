"""How a library's variants are judged, where the original is the only reference."""

import json

import pytest
import torch
from conftest import entries_of

import mutkern
from mutkern.audit.trials import Difference
from mutkern.compile import nvrtc
from mutkern.device.fresh_memory import FreshMemory
from mutkern.model import Symptom
from mutkern.ptx.rounding import arithmetic_epsilon
from mutkern.subjects.library.judge import CallJudge
from mutkern.witness import no_reference
from mutkern.witness.judge import MARGIN
from mutkern.witness.measure import ratio_to

OPS = """
import torch
import triton
import triton.language as tl


@triton.jit
def scale_kernel(x, y, factor, n, BLOCK: tl.constexpr):
    cells = tl.arange(0, BLOCK)
    tl.store(y + cells, tl.load(x + cells, mask=cells < n).to(tl.float32) * factor, mask=cells < n)


def scale(x):
    y, n = torch.empty_like(x), x.numel()
    scale_kernel[(1,)](x, y, 0.37, n, BLOCK=512)
    return y


@triton.jit
def widen_kernel(x, y, amount, BLOCK: tl.constexpr):
    cells = tl.arange(0, BLOCK)
    tl.store(y + cells, tl.load(x + cells).to(tl.float32) + amount)


def scale_and_widen(x):
    y = torch.empty(x.shape, device=x.device)
    widen_kernel[(1,)](scale(x), y, 0.001, BLOCK=512)
    return y
"""
TESTS = """
import pytest, torch
from ops import scale, scale_and_widen

@pytest.mark.parametrize("n", [99, 512])
def test_scale(n):
    x = torch.randn(n, device="cuda").bfloat16()
    assert torch.allclose(scale(x).float(), x.float() * 0.37, rtol=2e-2, atol=2e-2)

def test_both():
    x = torch.randn(512, device="cuda").bfloat16()
    assert torch.allclose(scale_and_widen(x), x.float() * 0.37, rtol=2e-2, atol=2e-2)
"""
# Each is a language, a pattern, its replacement, and an example.
RULES = {
    "slight-gain": ("triton", "$X * factor", "$X * factor * 1.002", "a * factor"),
    "doubled": ("triton", "$X * factor", "$X * factor * 2", "a * factor"),
    "doubled-too": ("triton", "$X * factor", "$X * factor * (1 + 1)", "a * factor"),
    "slight-shift": ("triton", "$X + amount", "$X + amount * 2", "a + amount"),
    "from-the-end": ("triton", "tl.load(x + $X)", "tl.load(x + 15 - $X)", "tl.load(x + a)"),
    "always-raises": ("python", "$X.numel()", 'int("no") * $X.numel()', "a.numel()"),
    "odd-raises": ("python", "$X.numel()", "len($X.numel() % 2 or $X)", "a.numel()"),
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judged")
    (folder / "ops.py").write_text(OPS)
    (folder / "test_ops.py").write_text(TESTS)
    (rules := folder / "rules" / "arithmetic").mkdir(parents=True)
    for name, (language, pattern, replacement, example) in RULES.items():
        examples = json.dumps([f"b = {example}", f"b = {replacement.replace('$X', 'a')}"])
        form = f"pattern = '{pattern}'\nreplace = '{replacement}'\nexample = {examples}"
        (rules / f"{name}.toml").write_text(f"summary = 'x'\n[[{language}]]\n{form}")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield folder


def audit(device="cpu", **options):
    options = {
        "rules": "rules",
        "rule": [name for name in RULES if name != "from-the-end"],
        "device": device,
    } | options
    return mutkern.audit_library("test_ops.py", "ops.py", variations=0, **options)


def by_rule(report):
    return {entry["rule"]: entry for entry in entries_of(report)}


@pytest.fixture(scope="module")
def report(project, device):
    return audit(device)


def test_an_error_below_one_step_of_bfloat16_is_a_fault(report):
    mutant = by_rule(report)["slight-gain"]
    assert (mutant["status"], mutant["cause"]) == ("missed", "tolerance")
    assert 5e-4 < mutant["severity"] < 4e-3


def test_an_output_that_is_computed_from_a_rounded_tensor_has_that_precision(report):
    mutant = by_rule(report)["slight-shift"]
    assert (mutant["status"], mutant["reason_code"]) == ("undecided", "no-witness")


COMPACT = """
import torch
import triton
import triton.language as tl


@triton.jit
def compact_kernel(x, y, count, factor, BLOCK: tl.constexpr):
    cells = tl.arange(0, BLOCK)
    values = tl.load(x + cells)
    tl.store(y + {slots}, values * factor, mask=values > 0)


def compact(x):
    y, count = torch.zeros_like(x), x.new_zeros(1, dtype=torch.int32)
    compact_kernel[(1,)](x, y, count, 1.0, BLOCK=16, num_warps=1)
    return y
"""
COMPACT_TEST = """
import torch
from ops import compact

def test_sum():
    x = torch.randn(16, device="cuda")
    assert torch.allclose(compact(x).sum(), x.relu().sum(), rtol=1e-2)
"""


@pytest.mark.parametrize(
    ("slots", "status"),
    [("tl.atomic_add(count + 0 * cells, 1, mask=values > 0)", "undecided"), ("cells", "missed")],
)
def test_another_order_is_no_fault_where_atomics_choose_it(project, tmp_path, monkeypatch, slots, status):
    (tmp_path / "ops.py").write_text(COMPACT.format(slots=slots))
    (tmp_path / "test_ops.py").write_text(COMPACT_TEST)
    monkeypatch.chdir(tmp_path)
    found = by_rule(audit(rules=project / "rules", rule=["from-the-end", "slight-gain"]))
    assert (found["from-the-end"]["status"], found["slight-gain"]["status"]) == (status, "missed")


@pytest.mark.parametrize(("dtype", "proves"), [("torch.int32", False), ("torch.float32", True)])
def test_integers_that_the_original_does_not_repeat_prove_nothing_in_other_calls(dtype, proves):
    first, second = (
        Difference("test", call, "top_k", "result", dtype, None, (1.0,), (1e-7,)) for call in "ab"
    )
    shape = Difference("test", "b", "top_k", "result", symptom=Symptom.WRONG_SHAPE)
    assert CallJudge([first], dict).wrong([first, second, shape]) == [shape] + [second] * proves


def test_fresh_memory_is_filled_although_a_test_has_wrapped_the_allocator(monkeypatch):
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **kwargs: new_empty(*args, **kwargs))
    with FreshMemory(7):
        assert torch.ones(1).new_empty(99, dtype=torch.uint8).tolist() == [7] * 99


def test_a_coarser_precision_allows_a_small_error(project):
    found = audit(rule="slight-gain", precision="bfloat16")
    assert found["mutants"][0]["status"] == "undecided"
    assert found["settings"]["precision"] == "bfloat16"
    assert "--precision bfloat16" in found["provenance"]["command"]


def test_a_mutant_is_unviable_only_if_it_raises_in_every_call(report):
    always, sometimes = (by_rule(report)[name] for name in ("always-raises", "odd-raises"))
    assert always["status"] == "unviable" and always["reason"].startswith("ValueError")
    assert (sometimes["status"], sometimes["how"]) == ("detected", "exception")
    assert sometimes["reason"].startswith("TypeError")


def test_the_same_code_counts_once_and_a_detected_fault_has_a_severity(report):
    first, second = (by_rule(report)[name] for name in ("doubled", "doubled-too"))
    assert first["status"] == "detected" and first["severity"] == pytest.approx(1, abs=0.01)
    assert (second["status"], second["duplicate_of"]) == ("duplicate", first["id"])
    counts = report["families"]["arithmetic"]
    assert (counts["faults"], counts["detected"], counts["severe_detected"]) == (3, 2, 2)


def test_the_report_has_the_coverage_and_the_tolerance_curve(report):
    coverage = {entry["problem"]: entry for entry in report["coverage"]}
    assert coverage["scale"]["dims"]["x.shape[0]"]["reached"] == [99, 512]
    detected = {point["tolerance"]: point["detected"] for point in report["tolerance"]["curve"]}
    assert (detected[1e-1], detected[1e-4]) == (2, 3)


def test_duplicates_in_different_shards_are_found_by_the_merge(project, tmp_path):
    options = {"rule": "doubled*", "repeats": 2}
    for index in (1, 2):
        (mutant,) = audit(shard=(index, 2), out=tmp_path / str(index), **options)["mutants"]
        assert mutant["status"] == "detected" and mutant["repeats"]["rejections"] == 2
    assert mutkern.merge_shards([tmp_path / "1", tmp_path / "2"]) == audit(**options)


def test_list_show_and_replay_tell_of_the_same_mutant(project, cli):
    subject = ("--mutate", "ops.py", "--rules", "rules")
    place, name = cli("list", *subject, "--rule", "slight-gain").stdout.split()[:2]
    assert place == "ops.py:10" and "* factor * 1.002" in cli("show", name, *subject).stdout
    replayed = cli(
        "replay", name, "test_ops.py", *subject, "--device", "cpu", "--variations=0", "--", "-k", "512"
    ).stdout
    assert "worst element" in replayed and "Missed: result of scale: off by" in replayed
    assert "Give either TESTS" in cli("replay", name, *subject).stderr


@pytest.mark.parametrize(
    ("result", "epsilon"),
    [
        ("__float2bfloat16(v * v + 1)", 2.0**-23),
        ("__hmul(x[i], x[0])", 2.0**-23),
        ("__float2bfloat16(__bfloat162float(__float2bfloat16(v * v)) + 1)", 2.0**-7),
        ("__hadd(__hmul(x[i], x[0]), x[1])", 2.0**-7),
        ("__float2bfloat16(__half2float(__float2half(v * v)) + 1)", 2.0**-10),
    ],
)
def test_only_a_rounding_before_the_last_lowers_the_precision(result, epsilon):
    source = f"""#include <cuda_bf16.h>
        #include <cuda_fp16.h>
        __global__ void f(const __nv_bfloat16* x, __nv_bfloat16* y) {{
          int i = threadIdx.x; float v = __bfloat162float(x[i]); y[i] = {result};
        }}"""
    assert arithmetic_epsilon(nvrtc.compile_unit(nvrtc.Unit("f.cu", source, "f", 89)).ptx) == epsilon


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
@pytest.mark.parametrize("size", [1, 7, 100, 10_000])
def test_two_correct_roundings_are_never_told_apart(dtype, size):
    spec, precision = mutkern.Tensor("", dtype=dtype), mutkern.Precision()
    generator = torch.Generator().manual_seed(0)
    # Products of short numbers often lie exactly between two steps, where the least error decides.
    factors = torch.randn(2, 50, size, generator=generator).to(dtype).double()
    for exact in (*factors.prod(0), *factors[0, :5, :1].expand(5, size) * 1.5):
        noise = 1 + 1e-6 * torch.randn(size, generator=generator, dtype=torch.float64)
        errors = no_reference.errors(spec, precision, (exact * noise).to(dtype), exact.to(dtype).double())
        assert ratio_to(errors, no_reference.floors(spec, precision)) <= MARGIN
