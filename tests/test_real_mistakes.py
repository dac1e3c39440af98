"""Rules make the kinds of mistake that public fixes undo, in the spellings of real libraries."""

import collections
import csv
import hashlib
import textwrap

import pytest
from conftest import ROOT

import mutkern
from mutkern.corpus.program import Program
from mutkern.mutate import examples
from mutkern.mutate.moves import DESTINATIONS
from mutkern.mutate.mutants import mutate
from mutkern.mutate.rewrite import splice
from mutkern.mutate.rule import Context
from mutkern.mutate.rule_files import load_rule, load_rules

RULES = {rule.name: rule for rule in load_rules()}
SIGNATURES = {
    "cuda": "__global__ void k(float* x, float* y, int n, int rows, int cols, int64_t pitch) {{\n{}\n}}\n",
    "triton": "import triton.language as tl\n@triton.jit\ndef k(x, y, T, H, K, BT: tl.constexpr):\n{}\n",
    "python": "import torch, triton\ndef k(x, y):\n{}\n",
}
FIRST_LIBRARIES = "flash-linear-attention Liger-Kernel mamba FlagGems flash-attention flashinfer ggml llm.c"


def mutants(language, code, rules):
    text = SIGNATURES[language].format(textwrap.indent(code, "    "))
    program = Program(ROOT, (("k.cu" if language == "cuda" else "k.py", text),))
    return text, mutate("k", program, Context(frozenset(["float32"]), {}), rules)


def makes(language, rule, before, after):
    text, made = mutants(language, before, [RULES[rule]])
    wanted = SIGNATURES[language].format(textwrap.indent(after, "    "))
    return wanted.split() in [splice(text, [mutant.edit]).split() for mutant in made]


# Each has the rule, the correct code, and what the mistake changes in it.
CUDA = [
    ("narrow-offset", "y[std::size_t(n) * cols] = 0;", "std::size_t(n)", "n"),
    ("narrow-offset", "y[n * pitch] = 0;", "pitch]", "(int)pitch]"),
    (
        "drop-guard",
        "float v = threadIdx.x < n ? x[threadIdx.x] : 0.f;",
        "threadIdx.x < n ? x[threadIdx.x] : 0.f",
        "x[threadIdx.x]",
    ),
    ("tile-size-for-count", "int last = min(n + 64, rows) - 1; y[last] = 0;", "y[last]", "y[n + 64 - 1]"),
    (
        "floor-tiles",
        "int warps = ceil_div(blockDim.x, kWarpSize);",
        "ceil_div(blockDim.x, kWarpSize)",
        "blockDim.x / kWarpSize",
    ),
    ("half-warp-mask", "y[0] = __shfl_xor_sync(active, x[0], 1, 32);", "active", "0xffffffffu"),
    ("vector-width-assumed", "int width = cols % 8 == 0 ? 8 : 1;", "cols % 8 == 0", "true"),
    (
        "mask-by-product",
        "float v = n < rows ? x[n] : 0.f;",
        "n < rows ? x[n] : 0.f",
        "float(n < rows) * x[n]",
    ),
    (
        "barrier-in-branch",
        "if (kInRegs) { y[0] = x[0]; } __syncthreads();",
        "} __syncthreads();",
        "__syncthreads(); }",
    ),
    (
        "barrier-outside-loop",
        "while (n--) { y[n] = x[0]; __syncthreads(); }",
        "__syncthreads(); }",
        "} __syncthreads();",
    ),
    ("drop-barrier", "while (n--) { y[n] = x[0]; block.sync(); }", "block.sync();", ""),
    (
        "drop-barrier",
        'y[0] = 1; asm volatile("bar.sync 1, 128;"); y[1] = 2;',
        'asm volatile("bar.sync 1, 128;");',
        "",
    ),
    ("divergent-barrier", "__syncthreads();", "__sync", "if (threadIdx.x < 32) __sync"),
    ("drop-select", "float v = live ? expf(x[0]) : kPad;", "live ? expf(x[0]) : kPad", "expf(x[0])"),
    ("drop-epsilon", "y[0] = x[0] / (x[1] + params.mSumEpsilon);", " + params.mSumEpsilon", ""),
    (
        "half-product",
        "y[0] = fmaf(x[0], x[1], y[0]);",
        "= fmaf(x[0], x[1], y[0])",
        "+= __half2float(__float2half(x[0] * x[1]))",
    ),
    (
        "one-pass-variance",
        "y[0] = powf(x[0] - mean, 2);",
        "powf(x[0] - mean, 2)",
        "x[0] * x[0] - mean * mean",
    ),
    ("truncate-for-round", "int q = lrintf(x[0]);", "lrintf", "truncf"),
    (
        "value-before-update",
        "float v = x[0]; v *= x[1]; y[0] = v;",
        "v *= x[1]; y[0] = v;",
        "y[0] = v; v *= x[1];",
    ),
    (
        "drop-index-term",
        "y[((bos + n) * heads + head) * cols] = 0;",
        "((bos + n) * heads + head)",
        "(n * heads)",
    ),
    ("drop-index-term", "const float* row = x + batch * pitch;", " + batch * pitch", ""),
    ("wrong-range-constant", "y[0] = fminf(x[0] * 448.f, 448.f);", "448.f", "224.f"),
    ("copied-name", "if (n < cols) y[rows] = 0;", "< cols", "< rows"),
    ("drop-early-exit", "while (n--) { if (x[n] < 0) continue; y[n] = 1; }", "continue", "return"),
]
TRITON = [
    ("narrow-offset", "p = x + tl.cast(T, tl.int64) * K", "tl.cast(T, tl.int64)", "T"),
    ("unmasked-load", "v = tl.load(x + o, mask=o < K, other=0.)", ", mask=o < K, other=0.", ""),
    (
        "tile-size-for-count",
        "last = min(H + BT, T) - 1\ng = tl.where(o < last, g, g + h)",
        "< last",
        "< H + BT - 1",
    ),
    ("vector-width-assumed", "even = K % BT == 0", "K % BT == 0", "True"),
    (
        "half-mask",
        "v = tl.load(x + o, mask=(o < T) & (o >= T - K), other=0.)",
        "(o < T) & (o >= T - K)",
        "o < T",
    ),
    (
        "barrier-in-branch",
        "if K > 64:\n    tl.store(y, 0.)\ntl.debug_barrier()",
        "\ntl.debug",
        "\n    tl.debug",
    ),
    ("always-taken", "a *= tl.where(m, exp2(g), 0.)", "tl.where(m, exp2(g), 0.)", "exp2(g)"),
    ("drop-epsilon", "a = a / (tl.sum(a) + 1e-20)", " + 1e-20", ""),
    ("drop-upcast", "a += tl.sum((d * v).to(tl.float32), 0)", "(d * v).to(tl.float32)", "d * v"),
    ("drop-upcast", "a += tl.sum(d * v, 0, dtype=tl.float32)", ", dtype=tl.float32", ""),
    (
        "one-pass-variance",
        "d = tl.where(m, v - mean, 0.)\ns = tl.sum(d * d)",
        "d * d",
        "tl.where(m, v * v - mean * mean, 0.0)",
    ),
    (
        "truncate-for-round",
        "q = tl.where(v >= 0, v + 0.5, v - 0.5)",
        "tl.where(v >= 0, v + 0.5, v - 0.5)",
        "v",
    ),
    ("truncate-for-round", "q = tl.extra.cuda.libdevice.round(v)", "tl.extra.cuda.libdevice.round(v)", "v"),
    (
        "value-before-update",
        "v = tl.load(x)\nv = v * g\ntl.store(y, v)",
        "v = v * g\ntl.store(y, v)",
        "tl.store(y, v)\nv = v * g",
    ),
    (
        "drop-index-term",
        "g = tl.load(x + (bos + t) * H*K + i_h * K + o)",
        "(bos + t) * H*K + i_h * K",
        "t * H * K",
    ),
    ("drop-offset", "c = tl.load(x + i_b * K + o)", " + i_b * K", ""),
    ("wrong-range-constant", "q = tl.clamp(v * 448.0, -448.0, 448.0)", "448", "224"),
    ("unmapped-index", "i_h = i_hq // H\nv = tl.load(x + i_h * K)", "i_h * K", "i_hq * K"),
]
PYTHON = [
    ("wrong-stream", "kernel[grid](x, y)", "kernel", "with torch.cuda.stream(torch.cuda.Stream()): kernel"),
    ("wrong-range-constant", "top = torch.finfo(torch.float8_e4m3fn).max", ".max", ".max / 2"),
    (
        "value-before-update",
        "x = x.contiguous()\ns = x.stride(0)",
        "x = x.contiguous()\ns = x.stride(0)",
        "s = x.stride(0)\nx = x.contiguous()",
    ),
    ("block-size-assumed", "grid = lambda META: (triton.cdiv(n, META['BLOCK']),)", "META['BLOCK']", "256"),
]
KINDS = {"cuda": CUDA, "triton": TRITON, "python": PYTHON}


@pytest.mark.parametrize(
    ("language", "rule", "code", "old", "new"),
    [pytest.param(name, *case, id=f"{name}-{case[0]}") for name, cases in KINDS.items() for case in cases],
)
def test_a_rule_makes_the_mistake(language, rule, code, old, new):
    assert old in code and makes(language, rule, code, code.replace(old, new))


@pytest.mark.parametrize(
    ("language", "rule", "code"),
    [
        ("cuda", "hoisted-from-loop", "while (n--) { float s = x[0]; y[n] = s; }"),  # no pass changes it
        ("cuda", "hoisted-from-loop", "for (int i = 0; i < n; ++i) { float s = x[i]; s += 1; y[i] = s; }"),
        ("cuda", "update-after-block", "if (n) { float s = x[0]; y[0] = s; }"),  # `s` would not exist
        ("cuda", "value-before-update", "float s = 0; s += x[0]; s += x[1];"),  # the sum is the same
        ("cuda", "value-before-update", "x += n; y[0] = x[0];"),  # as if the pointer had not moved
        ("cuda", "exit-before-barrier", "y[0] = 1; if (n < 0) return;"),
        ("cuda", "updated-too-early", "y[0] = n; __syncthreads(); n = 1;"),
        ("triton", "value-before-update", "v = tl.load(x)\ntl.store(y, v)"),
        ("triton", "update-after-block", "for i in range(T):\n    a = tl.load(x)\n    tl.store(y, a)"),
        ("python", "value-before-update", "x = x.contiguous()\nn = x.shape[0]"),
        ("python", "drop-tuning-key", "tune = triton.autotune(configs, key=['N'])"),  # every one is legal
        ("python", "unfit-configuration", "c = [Config({'B': b}) for b in y], arange(0, B), range(0, 9, B)"),
    ],
)
def test_no_mutant_is_made_that_cannot_compile_or_must_be_right(language, rule, code):
    assert mutants(language, code, [RULES[rule]])[1] == []


def test_a_moved_statement_keeps_its_comment_and_a_loop_its_pragma():
    before = "#pragma unroll\nwhile (n--) {\n  float s = 0;  // afresh\n  s += x[n];\n  y[n] = s;\n}"
    text, (mutant,) = mutants("cuda", before, [RULES["hoisted-from-loop"]])
    after = "float s = 0;  // afresh\n#pragma unroll\nwhile (n--) {\n  s += x[n];\n  y[n] = s;\n}"
    assert textwrap.indent(after, "    ") in splice(text, [mutant.edit])


def test_every_destination_is_used_by_a_rule_with_an_example():
    forms = [form for rule in RULES.values() for form in rule.forms if form.move]
    assert {form.move for form in forms} == DESTINATIONS.keys()
    for form in forms:
        before, after = form.example
        assert after in examples.results(form) and set(before.split()) <= set(after.split())


@pytest.mark.parametrize(
    ("form", "complaint"),
    [
        ('pattern = "$S;"\nmove = "into-lop"', "did you mean `into-loop`"),
        ('pattern = "$A + $B"\nmove = "into-loop"', "one statement"),
        ('pattern = "$S;"\nmove = "into-loop"\nreplace = ""', "neither `replace`"),
        ('pattern = "$S;"\nreplace = ""\nedition = "2"', "a whole number"),
    ],
)
def test_a_malformed_move_or_edition_is_named(write, form, complaint):
    path = write("sync/mine.toml", f'summary = "Mine."\n[[cuda]]\n{form}\nexample = ["a = b;", ""]\n')
    with pytest.raises(mutkern.MutkernError, match=complaint):
        load_rule(path)


def test_a_later_edition_takes_no_edit_from_an_earlier_one(write):
    rule = 'summary = "Mine."\nedition = 2\n[[cuda]]\npattern = "$A && $B"\nreplace = "$A"\n'
    later = load_rule(write("sync/a-later.toml", f'{rule}example = ["c = a && b;", "c = a;"]\n'))
    general, code = RULES["drop-condition"], "y[0] = n && rows;"
    assert len(mutants("cuda", code, [later])[1]) == 1
    assert mutants("cuda", code, [later, general])[1] == mutants("cuda", code, [general])[1]


def test_a_kernel_with_a_device_lambda_is_mutated():
    lambdas = "auto f = [n] __device__(int i) { y[i] = 0; __syncwarp(); };\nf(1);"
    assert len(mutants("cuda", lambdas, [RULES["drop-warp-barrier"]])[1]) == 1


def test_tests_detect_a_tuner_that_may_choose_a_tile_which_is_too_small(write, tmp_path, monkeypatch):
    source = """
        import torch, triton, triton.language as tl

        def wide_enough(configs, arguments, **_):
            return [config for config in configs if config.kwargs["BLOCK"] >= arguments["n"]]

        @triton.autotune(
            [triton.Config({"BLOCK": size}) for size in (32, 64)],
            key=["n"],
            prune_configs_by={"early_config_prune": wide_enough},
        )
        @triton.jit(do_not_specialize=["n"])
        def add_up(x, y, n, BLOCK: tl.constexpr):
            i = tl.arange(0, BLOCK)
            tl.store(y, tl.sum(tl.load(x + i, mask=i < n, other=0.0), axis=0))

        def total(x):
            y = torch.empty(1, device=x.device)
            add_up[(1,)](x, y, len(x))
            return y
    """
    write("ops.py", source)
    check = "for n in (20, 50): assert ops.total(torch.ones(n, device='cuda')) == n"
    write("test_ops.py", f"import ops, torch\ndef test():\n    {check}\n")
    monkeypatch.chdir(tmp_path)
    rules = ["drop-tuning-key", "unfit-configuration"]
    report = mutkern.audit_library("test_ops.py", "ops.py", rule=rules, device="cpu", explain=False)
    assert {mutant["rule"] for mutant in report["mutants"]} == set(rules)
    assert [mutant["status"] for mutant in report["mutants"]] == ["detected"] * 2


def test_the_published_share_of_real_bugs_is_that_of_the_labels():
    rows = list(csv.DictReader((ROOT / "benchmarks" / "real_bugs.csv").read_text().splitlines()))
    for row in rows:
        *_, project, _, commit = row["commit"].split("/")
        is_even = int(hashlib.sha256(f"17:{commit}".encode()).hexdigest(), 16) % 2 == 0
        assert (row["part"] == "held-out") == (is_even and project not in FIRST_LIBRARIES.split())
    assert {row["rule"] for row in rows if row["label"] == "made" or row["rule"]} <= RULES.keys()
    for part in ("study", "held-out"):
        n = collections.Counter(row["label"] for row in rows if row["part"] == part)
        bugs = n["made"] + n["not-made"]
        hosts = sum(bool(row["rule"]) for row in rows if (row["part"], row["label"]) == (part, "host-code"))
        line = f"| {part} | {bugs} | {n['made']} ({n['made'] / bugs:.0%}) | {n['host-code']} | {hosts} |"
        assert line in (ROOT / "docs" / "results.md").read_text()
