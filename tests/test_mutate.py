"""Matching, rewriting and ids."""

import pytest
from conftest import edit

import mutkern
from mutkern.mutate import examples
from mutkern.mutate.cuda import CudaSource
from mutkern.mutate.pattern import Pattern
from mutkern.mutate.rule import Context, Form


def form(language, pattern, replacement, code="", **conditions):
    parser = examples.SOURCES[language]
    return Form(language, Pattern(pattern, parser), Pattern(replacement, parser), (code, ""), **conditions)


@pytest.mark.parametrize(
    ("language", "pattern", "replacement", "code", "expected"),
    [
        # Structure decides, not text.
        ("cuda", "expf($A - $B)", "$A", 'c = expf(a - b + c); // expf(a - b)\nf("expf(a - b)");', []),
        ("cuda", "expf($A - $B)", "$B", "c = expf( ((a)-\n  b) );", ["c = b;"]),
        ("triton", "tl.exp($A - $B)", "$B", "c = tl.exp(a - b + 1)  # tl.exp(a - b)", []),
        ("cuda", "$A * $A", "$A", "c = (a + b) * (a+b) + a * b;", ["c = a + b + a * b;"]),
        ("cuda", "$A * 1.0f", "$A", "c = a * 1.f + b * 1;", ["c = a + b * 1;"]),
        # Parentheses appear where the meaning needs them.
        ("cuda", "f($A)", "$A * c", "a = b / f(a + b);", ["a = b / ((a + b) * c);"]),
        ("cuda", "$A * $B", "$A + $B", "a = c - a * b;", ["a = c - (a + b);"]),
        ("cuda", "f($A)", "-$A", "a = f(-b);", ["a = -(-b);"]),
        ("triton", "f($A)", "$A ** 2", "c = f(-a) ** b", ["c = ((-a) ** 2) ** b"]),
        ("triton", "f($A)", "$A.to(b)", "c = f(a if n else b)", ["c = (a if n else b).to(b)"]),
        ("triton", "f($A)", "$A", "c = f(a +\n      b)", ["c = (a +\n      b)"]),
        # Lists of arguments, which may be empty.
        ("cuda", "f($A, $$B)", "g($$B, $A)", "f(a); f(a, b, c);", ["g(a); f(a, b, c);", "f(a); g(b, c, a);"]),
        ("triton", "f($$A, k=$K, $$B)", "f($$A, $$B)", "f(a, j=1, k=2, m=3)", ["f(a, j=1, m=3)"]),
        ("triton", "f($$A, k=$K, $$B)", "f($$A, $$B)", "f(k=2)", ["f()"]),
        # A statement stays one statement.
        ("cuda", "f();", "", "if (n) f(); a = b;", ["if (n) { } a = b;"]),
        ("cuda", "f();", "f(); g();", "if (n) f(); else a = b;", ["if (n) { f(); g(); } else a = b;"]),
        ("triton", "f();", "", "if n:\n    f()", ["if n:\n    pass"]),
        ("triton", "f();", "f(); g();", "if n: f()", ["if n: f(); g()"]),
        (
            "triton",
            "if $C:\n    $$S",
            "if $C:\n    pass",
            "if n:\n    f()  # why\n    g()",
            ["if n:\n# why\npass"],
        ),
        # Comments and layout survive, inside the match too.
        ("cuda", "$A < $B", "$A <= $B", "j = i  /* größer */<n;", ["j = i  /* größer */<=n;"]),
        ("cuda", "f($A, $B)", "$B", "c = f(a, // why\n  b);", ["c = // why\nb;"]),
        ("triton", "f($A, $B)", "f($B, $A)", "f(\n  a,  # ü\n  b,\n)", ["f(\n  b,  # ü\n  a,\n)"]),
        ("triton", "f($A, $B)", "$B", "c = f(a,  # why\n  b)", ["c = (  # why\nb)"]),
    ],
)
def test_rewriting(language, pattern, replacement, code, expected):
    def lines(text):
        return [line.strip() for line in text.splitlines()]

    results = examples.results(form(language, pattern, replacement, code))
    assert list(map(lines, results)) == list(map(lines, expected))


@pytest.mark.parametrize(
    ("language", "code", "floats"),
    [
        ("cuda", "c = a + 1; j = i + 1; y = x + 1; c = x[i] + 1;", ["c = a - 1;", "c = x[i] - 1;"]),
        ("cuda", "auto d = tile[i][j]; auto e = tile[i]; f(d + 1, e + 1);", ["f(d - 1, e + 1);"]),
        ("triton", "c = a + 1; d = i + 1; e = x + 1; f = tl.exp(b) + 1", ["c = a - 1", "f = tl.exp(b) - 1"]),
    ],
)
def test_conditions_tell_floats_from_indices_and_pointers(language, code, floats):
    results = examples.results(form(language, "$A + 1", "$A - 1", code, when={"A": ("float",)}))
    assert len(results) == len(floats)
    assert all(wanted in result for wanted, result in zip(floats, results, strict=True))


def test_code_around_a_parse_error_is_still_mutated_and_host_code_is_not():
    source = CudaSource(
        "__global__ void broken(int i) { DISPATCH(i, [&] @@ ; }\n"
        "__global__ void fine(float* y, int i, int n) { if (i < n) y[i] = 0; }\n"
        "int host(int i, int n) { return i < n; }\n"
    )
    assert source.root.broken
    (site,) = form("cuda", "$A < $B", "$A <= $B").sites(source, Context(frozenset(), {}))
    assert "if (i <= n)" in site.text


def test_the_same_input_gives_the_same_mutants_in_any_process(command):
    first, second = (command("list", "--corpus", "kda", "--json", PYTHONHASHSEED=s).stdout for s in "12")
    assert first == second
    assert first.count('"id"') > 500


def test_ids_survive_edits_elsewhere_in_the_file(softmax):
    def changes():
        mutants = [mutant for mutant in mutkern.list_mutants(softmax) if not mutant["benign"]]
        return {m["id"]: [line for line in m["diff"].splitlines() if line[0] != "@"] for m in mutants}

    before = changes()
    edit(softmax / "block.cu", "// One", "__device__ int f(int i, int n) { return i < n; }\n\n// Just one")
    edit(softmax / "block.cu", "  float top", "  if (n < 1) return;\n  float top")
    edit(softmax / "row.py", "    columns =", "    # Spalten\n    unused = n - 1\n    columns =")
    after = changes()
    assert len(after) > len(before) > 50
    assert {name: after[name] for name in before} == before


def test_line_ends_and_a_byte_order_mark_change_nothing(softmax):
    before = mutkern.list_mutants(softmax)
    for name in ("block.cu", "block.py", "row.py", "problem.py"):
        (softmax / name).write_bytes(b"\xef\xbb\xbf" + (softmax / name).read_bytes().replace(b"\n", b"\r\n"))
    assert mutkern.list_mutants(softmax) == before


def test_the_precision_policy_decides_which_rules_apply(softmax):
    def rules():
        return {mutant["rule"] for mutant in mutkern.list_mutants(softmax)}

    assert {"fast-exp", "half-operand"} <= rules()
    edit(softmax / "problem.py", "Problem, Range", "Precision, Problem, Range")
    edit(
        softmax / "problem.py",
        "    reference=",
        '    precision=Precision("float16", approximate=False),\n    reference=',
    )
    assert not {"fast-exp", "half-operand"} & rules()
