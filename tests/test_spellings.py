"""Rules apply to code as real libraries write it, and make the mistakes that their fixes undo."""

import json

import pytest
from conftest import ROOT

import mutkern
from mutkern.mutate import examples
from mutkern.mutate.pattern import Pattern
from mutkern.mutate.rule_files import load_rules
from mutkern.mutate.spellings import SPELLINGS

CUDA = """
__global__ void k(const float* x, float* y, Params params, int i, int n, int stride) {
  for (int k = 0; k < n; k += 1) { y[k] += x[k]; }
  float v = __ldg(x + stride * i);
  v = v + std::exp(v - y[0]);
  block.sync();
  int tiles = ceil_div(params.seqlen_q, kBlockM);
  if (params.seqlen_k > i) y[static_cast<int64_t>(i) * params.o_stride + params.do_stride] = v;
  y[(size_t)tiles * n] = 0;
}
"""
TRITON = """
import torch, triton, triton.language as tl

@triton.autotune(
    configs=CONFIGS,
    reset_to_zero=["y"],
    key=["K"],
)
@triton.jit
def k(x, y, bounds, K: tl.constexpr, V: tl.constexpr):
    row = tl.program_id(axis=0)
    if row < 0: return
    start, end = tl.load(bounds + row).to(tl.int64), tl.load(bounds + row + 1).to(tl.int64)
    i = tl.arange(0, V)
    a = tl.load(x + start + i, i < K, 0, eviction_policy='evict_last')
    b = tl.maximum(exp(a), a, propagate_nan=tl.PropagateNan.ALL)
    tl.store(y + i, tl.where(i < V, b, float('-inf')))

def scan(x, y, cu_seqlens=None):
    if x.size(0) == 0:
        return y
    k[(-(-len(x) // 8),)](x, y, cu_seqlens.int(), 8, 8)

def layer(x, y, cu_seqlens=None):
    return scan(x, y=y, cu_seqlens=cu_seqlens)
"""


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    """The files that each rule makes of each source."""
    folder, results = tmp_path_factory.mktemp("spellings"), {}
    for name, text in (("ops.cu", CUDA), ("ops.py", TRITON)):
        (folder / name).write_text(text)
        for mutant in mutkern.list_mutants(mutate=folder / name):
            results.setdefault((text, mutant["rule"]), []).append(patched(text, mutant["diff"]))
    return results


def patched(text, diff):
    lines = text.split("\n")
    for hunk in reversed(diff.split("\n@@ -")[1:]):
        head, *changes = hunk.splitlines()
        start, removed = int(head.split()[0].split(",")[0]), sum(line[0] == "-" for line in changes)
        start -= bool(removed)
        lines[start : start + removed] = [line[1:] for line in changes if line[0] == "+"]
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("source", "rule", "old", "new"),
    [
        (CUDA, "late-start", "k = 0; k < n; k += 1", "k = 1; k < n; k += 1"),
        (CUDA, "unit-stride-assumed", "stride * i)", "i)"),
        (CUDA, "overwrite-accumulator", "v = v + std", "v = std"),
        (CUDA, "wrong-exp-base", "std::exp", "exp2f"),
        (CUDA, "warp-barrier-for-block", "block.sync();", "__syncwarp();"),
        (CUDA, "floor-tiles", "ceil_div(params.seqlen_q, kBlockM)", "params.seqlen_q / kBlockM"),
        (CUDA, "short-bound", "seqlen_k > i", "seqlen_k - 1 > i"),
        (CUDA, "narrow-offset", "static_cast<int64_t>(i)", "i"),
        (CUDA, "similar-name", ".o_stride", ".do_stride"),
        (CUDA, "similar-name", "seqlen_k", "seqlen_q"),
        (CUDA, "drop-reset", "y[(size_t)tiles * n] = 0;", ""),
        (TRITON, "wrong-grid-axis", "axis=0", "axis=1"),
        (TRITON, "wrong-exp-base", "exp(a)", "tl.exp2(a)"),
        (TRITON, "wrong-padding", "i < K, 0, eviction_policy='evict_last'", "mask=i < K, other=1.0"),
        (TRITON, "zero-for-minus-infinity", "float('-inf')", "0.0"),
        (TRITON, "floor-tiles", "-(-len(x) // 8)", "len(x) // 8"),
        (TRITON, "narrow-offset", "int64", "int32"),  # in two places, since either makes `end - start` wide
        (TRITON, "similar-name", "i < K", "i < V"),
        (TRITON, "drop-early-exit", "if row < 0: return", "pass"),
        (TRITON, "drop-early-exit", "if x.size(0) == 0:\n        return y", "pass"),
        (TRITON, "drop-cast", "cu_seqlens.int()", "cu_seqlens"),
        (TRITON, "drop-reset", '    reset_to_zero=["y"],\n', ""),
        (TRITON, "drop-argument", ", propagate_nan=tl.PropagateNan.ALL", ""),
        (TRITON, "drop-argument", ", cu_seqlens=cu_seqlens", ""),
    ],
    ids=lambda value: {CUDA: "cuda", TRITON: "triton"}.get(value, value),
)
def test_a_rule_makes_this_edit_and_no_other_with_it(edited, source, rule, old, new):
    assert old in source and source.replace(old, new) in edited[source, rule]


def test_a_required_argument_is_kept_and_no_edit_is_made_twice(edited):
    assert len(edited[TRITON, "drop-argument"]) == 2
    general = {rule.name for rule in load_rules() if rule.general}
    texts = [text for texts in edited.values() for text in texts]
    assert all(texts.count(t) == 1 for (_, rule), own in edited.items() if rule in general for t in own)


@pytest.mark.parametrize("language", SPELLINGS)
def test_a_reading_uses_only_the_code_that_is_written(language):
    for spelling in SPELLINGS[language]():
        written, read = (Pattern(c, examples.SOURCES[language]) for c in (spelling.written, spelling.read))
        assert read.names | {*spelling.when, *spelling.like} <= written.names | {"site"}, spelling
        assert written.is_statements == read.is_statements and len(read.nodes) == 1, spelling


def test_released_ids_still_name_the_same_edits():
    released = ROOT / "tests" / "recorded" / "released" / "0a49940"
    report = json.loads((released / "audit" / "report.json").read_text())
    now = {m["id"]: m["diff"] for m in mutkern.list_mutants(released / "corpus", rules=released / "rules")}
    assert all(now[entry["id"]] == entry["diff"] for entry in (*report["mutants"], *report["controls"]))


@pytest.mark.slow
def test_a_librarys_tests_detect_a_tuner_that_does_not_reset_its_output(write, tmp_path, monkeypatch):
    source = """
        import torch, triton, triton.language as tl

        @triton.autotune([triton.Config({"BLOCK": n}) for n in (32, 64)], [], reset_to_zero=["y"])
        @triton.jit
        def add_up(x, y, BLOCK: tl.constexpr):
            tl.atomic_add(y, tl.sum(tl.load(x + tl.arange(0, 32)), axis=0))

        def total(x):
            y = torch.zeros(1, device=x.device)
            add_up[(1,)](x, y)
            return y
    """
    write("ops.py", source)
    write(
        "test_ops.py", "import ops, torch\ndef test(): assert ops.total(torch.ones(32, device='cuda')) == 32"
    )
    monkeypatch.chdir(tmp_path)
    report = mutkern.audit_library("test_ops.py", "ops.py", rule="drop-reset", device="cpu", variations=0)
    assert [mutant["status"] for mutant in report["mutants"]] == ["detected"]
